"""Prototypical contrastive learning (Li et al., ICLR 2021), with the myPCL fork's additions."""

from ignite_tasks.pcl.cluster_report import ClusterReport
from ignite_tasks.pcl.datasets import LabelledWarmUp, ViewPairs
from ignite_tasks.pcl.encoders import SmallConvNet
from ignite_tasks.pcl.knn import KNNMonitor
from ignite_tasks.pcl.linear_probe import BackboneUnchanged, LinearProbe
from ignite_tasks.pcl.model import PCL
from ignite_tasks.pcl.prediction import features_of_file
from ignite_tasks.pcl.queue_report import QueueReport
from ignite_tasks.pcl.svm_report import svm_report
from ignite_tasks.pcl.voc import voc_svm

__all__ = [
    "PCL",
    "BackboneUnchanged",
    "ClusterReport",
    "KNNMonitor",
    "LabelledWarmUp",
    "LinearProbe",
    "QueueReport",
    "SmallConvNet",
    "ViewPairs",
    "features_of_file",
    "svm_report",
    "voc_svm",
]
