"""Ready-made networks, for any image size, channel count and width."""

from snn.models.competitive import diehl_cook
from snn.models.convnets import fast_cnn, plif_net, unet, vgg9_bntt, vgg11_bntt, vgg16
from snn.models.dense import delay_mlp, mlp, rsnn
from snn.models.network import Network
from snn.models.resnet import ms_resnet18, resnet19, sew_resnet18
from snn.models.transformers import qkformer, spike_driven_transformer, spikformer

__all__ = [
    "Network",
    "delay_mlp",
    "diehl_cook",
    "fast_cnn",
    "mlp",
    "ms_resnet18",
    "plif_net",
    "qkformer",
    "resnet19",
    "rsnn",
    "sew_resnet18",
    "spike_driven_transformer",
    "spikformer",
    "unet",
    "vgg9_bntt",
    "vgg11_bntt",
    "vgg16",
]
