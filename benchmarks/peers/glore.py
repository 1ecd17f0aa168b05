"""The GloRe networks as the paper gives them, on Conv3d: the baseline, and the tests' reference.

It shares no code with ignite_tasks.glore. The state dicts are interchangeable.
"""

from collections import OrderedDict

from torch import nn, optim

RESNET50 = {"blocks": (3, 4, 6, 3), "units": {3: (1, 3), 4: (1, 3, 5)}}
RESNET101 = {"blocks": (3, 4, 23, 3), "units": {3: (1, 3), 4: (6, 12, 18)}}
SLIM = {"blocks": (1, 1), "units": {3: (1,)}, "width": 16}
LAYOUTS = {"ResNet-50": RESNET50, "ResNet-101": RESNET101, "slim": SLIM}


def build_sequential(**layers):
    return nn.Sequential(OrderedDict(layers))


def build_norm(channels):
    return nn.BatchNorm3d(channels, eps=1e-4)


def build_conv(in_channels, out_channels, kernel, stride=1):
    return nn.Conv3d(
        in_channels, out_channels, kernel, stride, [size // 2 for size in kernel], bias=False
    )


def build_layer(in_channels, out_channels, kernel, stride=1):
    return build_sequential(
        bn=build_norm(in_channels),
        relu=nn.ReLU(inplace=True),
        conv=build_conv(in_channels, out_channels, kernel, stride),
    )


class Unit(nn.Module):
    def __init__(self, channels, nodes):
        super().__init__()
        self.conv_state = nn.Conv3d(channels, 2 * nodes, 1)
        self.conv_proj = nn.Conv3d(channels, nodes, 1)
        self.gcn = build_sequential(
            conv1=nn.Conv1d(nodes, nodes, 1), conv2=nn.Conv1d(2 * nodes, 2 * nodes, 1, bias=False)
        )
        self.conv_extend = nn.Conv3d(2 * nodes, channels, 1, bias=False)
        self.blocker = build_norm(channels)
        nn.init.zeros_(self.blocker.weight)

    def forward(self, x):
        assignment = self.conv_proj(x).flatten(2)
        nodes = self.conv_state(x).flatten(2) @ assignment.mT
        nodes = self.gcn.conv2((nodes + self.gcn.conv1(nodes.mT).mT).relu())
        return x + self.blocker(self.conv_extend((nodes @ assignment).unflatten(2, x.shape[2:])))


class Block(nn.Module):
    def __init__(self, in_channels, mid_channels, kernel_frames, stride, is_first):
        super().__init__()
        self.conv_m1 = build_layer(in_channels, mid_channels, (kernel_frames, 1, 1))
        self.conv_m2 = build_layer(mid_channels, mid_channels, (1, 3, 3), stride)
        self.conv_m3 = build_layer(mid_channels, 4 * mid_channels, (1, 1, 1))
        self.conv_w1 = (
            build_layer(in_channels, 4 * mid_channels, (1, 1, 1), stride)
            if is_first
            else nn.Identity()
        )

    def forward(self, x):
        return self.conv_m3(self.conv_m2(self.conv_m1(x))) + self.conv_w1(x)


def plain_resnet(classes, blocks, units, width=64, dropout=0.5):
    channels = width // 2
    network = build_sequential(
        conv1=build_sequential(
            conv=build_conv(3, channels, (3, 5, 5), (1, 2, 2)),
            bn=build_norm(channels),
            relu=nn.ReLU(inplace=True),
            pool=nn.MaxPool3d((1, 3, 3), (1, 2, 2), (0, 1, 1)),
        )
    )
    strides = [1, 2, (1, 2, 2), (1, 2, 2)]
    temporal_blocks = [range(1, 99), range(1, 99, 2), range(1, 99, 2), [2]]
    for stage, count, stride, temporal in zip(range(2, 6), blocks, strides, temporal_blocks):
        layers, mid_channels = {}, width * 2 ** (stage - 2)
        for number in range(1, count + 1):
            is_first, kernel_frames = number == 1, 3 if number in temporal else 1
            layers[f"B{number:02}"] = Block(
                channels, mid_channels, kernel_frames, stride if is_first else 1, is_first
            )
            channels = 4 * mid_channels
            if number in units.get(stage, ()):
                layers[f"B{number:02}_extra"] = Unit(channels, mid_channels)
        network.add_module(f"conv{stage}", build_sequential(**layers))
    network.tail = build_sequential(
        bn=build_norm(channels), relu=nn.ReLU(inplace=True), pool=nn.AdaptiveAvgPool3d(1)
    )
    network.flatten = nn.Flatten()
    network.dropout = nn.Dropout(dropout)
    network.classifier = nn.Linear(channels, classes)
    return network


def build_sgd(network):
    return optim.SGD(network.parameters(), 0.005, momentum=0.9, weight_decay=1e-4, nesterov=True)
