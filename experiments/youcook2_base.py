"""HCN's baseline on YouCook2: the same transformer without the neighbouring events."""

from youcook2_hcn import *

architecture = "base"
