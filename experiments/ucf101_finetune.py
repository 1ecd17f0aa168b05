"""Fine-tunes a Kinetics GloRe ResNet-50 on UCF101, or on any other video directory.

To start from a run of your own: --set weights=results/kinetics_r50-00
"""

from kinetics_r50 import *

data = "data/ucf101"
weights = (
    "https://dl.fbaipublicfiles.com/glore/kinetics/resnet50-lite_3d_8x8_w-glore_2-3_ep-0000.pth"
)
lr_multipliers = {"classifier.*": 1.0, "*": 0.5}

# Not published, and not tuned. UCF101 has about 9,500 training videos.
epoch = 40
lr = 0.005
warmup = 150
lr_steps = [190_000, 285_000, 350_000]
precise_bn = 50
