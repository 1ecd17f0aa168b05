"""Pre-activation 3D ResNets with GloRe units, with the released checkpoints' state dict keys."""

from collections.abc import Collection, Mapping, Sequence

from torch import Tensor, nn
from torch.nn import functional

from ignite_tasks.glore.folded import FoldedConv, fold_time, unfold_time
from ignite_tasks.glore.fused import can_fuse_block, run_fused_block
from ignite_tasks.glore.inflation import inflate_weights
from ignite_tasks.glore.unit import BN_EPS, GloRe3d, initialize_weights

Triple = tuple[int, int, int]
_FIRST_STRIDES = {2: (1, 1, 1), 3: (2, 2, 2), 4: (1, 2, 2), 5: (1, 2, 2)}


class GloReResNet(nn.Module):
    """Maps clips of B x 3 x T x H x W, of any length and size, to class logits.

    Args:
        classes: The number of classes.
        blocks: The number of residual blocks in each of up to four stages, `conv2` to `conv5`.
        width: The bottleneck width of `conv2`. It doubles with each stage.
        units: Maps a stage number to the 1-based numbers of the blocks that a GloRe unit follows.
            The default is the odd blocks of `conv3` and `conv4`.
        dropout: The dropout rate before the classifier.
        fused_kernels: Whether to compute BN, ReLU and the residual addition inside the k x 1 x 1
            convolutions, with Triton. Blocks that the kernels do not support run as they do
            without it. It can be changed later, through the attribute of the same name.
    """

    def __init__(
        self,
        classes: int,
        blocks: Sequence[int] = (3, 4, 6, 3),
        width: int = 64,
        units: dict[int, Collection[int]] | None = None,
        dropout: float = 0.5,
        fused_kernels: bool = False,
    ) -> None:
        super().__init__()
        self.fused_kernels = fused_kernels
        if not 1 <= len(blocks) <= len(_FIRST_STRIDES) or min(blocks) < 1:
            raise ValueError(f"blocks must be one to four positive counts, got blocks={blocks}.")
        counts = dict(zip(_FIRST_STRIDES, blocks))
        if units is None:
            units = {stage: range(1, counts.get(stage, 0) + 1, 2) for stage in (3, 4)}
        for stage, block_numbers in units.items():
            if missing := set(block_numbers) - set(range(1, counts.get(stage, 0) + 1)):
                raise ValueError(f"units names block {min(missing)}, which conv{stage} lacks.")

        channels = width // 2
        self.conv1 = _Stem(channels)
        for stage, count in counts.items():
            mid_channels = width * 2 ** (stage - 2)
            self.add_module(
                f"conv{stage}", _Stage(stage, count, channels, mid_channels, units.get(stage, ()))
            )
            channels = 4 * mid_channels
        self.tail = nn.ModuleDict({"bn": nn.BatchNorm2d(channels, eps=BN_EPS)})
        self.dropout = nn.Dropout(dropout)
        self.classifier = nn.Linear(channels, classes)
        initialize_weights(self)

    def forward(self, clips: Tensor) -> Tensor:
        if clips.ndim != 5 or clips.shape[1] != 3:
            raise ValueError(f"clips must be B x 3 x T x H x W, got {tuple(clips.shape)}.")
        batch_size = clips.shape[0]
        frames = self.conv1(clips)
        for stage in self.children():
            if isinstance(stage, _Stage):
                frames = stage(frames, batch_size, self.fused_kernels)
        positions = self.tail["bn"](frames).relu_().movedim(1, -1).unflatten(0, (batch_size, -1))
        features = positions.mean((1, 2, 3))
        return self.classifier(self.dropout(features))

    def adapt_weights(self, state: Mapping[str, Tensor]) -> Mapping[str, Tensor | None]:
        """Inflate `state` if it belongs to the 2D network. The weight loader calls this."""
        return inflate_weights(state, self.state_dict())


def resnet50(classes: int, dropout: float = 0.5, fused_kernels: bool = False) -> GloReResNet:
    """Build the published RESNET50_3D_GCN_X5, a 3D ResNet-50 with five GloRe units.

    Args:
        classes: The number of classes.
        dropout: The dropout rate before the classifier.
        fused_kernels: Whether to use the Triton kernels, as in `GloReResNet`.
    """
    return GloReResNet(classes, dropout=dropout, fused_kernels=fused_kernels)


def resnet101(classes: int, dropout: float = 0.5, fused_kernels: bool = False) -> GloReResNet:
    """Build the published RESNET101_3D_GCN_X5, a 3D ResNet-101 with five GloRe units.

    Args:
        classes: The number of classes.
        dropout: The dropout rate before the classifier.
        fused_kernels: Whether to use the Triton kernels, as in `GloReResNet`.
    """
    units: dict[int, Collection[int]] = {3: (1, 3), 4: (6, 12, 18)}
    return GloReResNet(classes, (3, 4, 23, 3), 64, units, dropout, fused_kernels)


class _Stem(nn.Module):
    def __init__(self, out_channels: int) -> None:
        super().__init__()
        self.conv = FoldedConv(3, out_channels, (3, 5, 5), (1, 2, 2))
        self.bn = nn.BatchNorm2d(out_channels, eps=BN_EPS)

    def forward(self, clips: Tensor) -> Tensor:
        # ReLU commutes with max pooling, and processes a quarter of the values after it.
        return functional.max_pool2d(self.bn(self.conv.convolve_clips(clips)), 3, 2, 1).relu()


class _Stage(nn.Module):
    def __init__(
        self, stage: int, count: int, in_channels: int, mid_channels: int, units: Collection[int]
    ) -> None:
        super().__init__()
        for number in range(1, count + 1):
            temporal = {2: True, 5: number == 2}.get(stage, number % 2 == 1)
            stride = _FIRST_STRIDES[stage] if number == 1 else (1, 1, 1)
            self.add_module(
                f"B{number:02}", _Block(in_channels, mid_channels, 3 if temporal else 1, stride)
            )
            in_channels = 4 * mid_channels
            if number in units:
                self.add_module(f"B{number:02}_extra", GloRe3d(in_channels, mid_channels))

    def forward(self, frames: Tensor, batch_size: int, fused_kernels: bool = False) -> Tensor:
        moments = None  # of `frames`, where a fused block has computed them
        for layer in self.children():
            if not isinstance(layer, _Block):
                frames, moments = fold_time(layer(unfold_time(frames, batch_size))), None
            elif fused_kernels and can_fuse_block(layer, frames):
                frames, moments = run_fused_block(layer, frames, batch_size, moments)
            else:
                frames, moments = layer(frames, batch_size), None
        return frames


class _Block(nn.Module):
    def __init__(
        self, in_channels: int, mid_channels: int, kernel_frames: int, stride: Triple
    ) -> None:
        super().__init__()
        out_channels = 4 * mid_channels
        self.conv_m1 = _Layer(in_channels, mid_channels, (kernel_frames, 1, 1))
        self.conv_m2 = _Layer(mid_channels, mid_channels, (1, 3, 3), stride)
        self.conv_m3 = _Layer(mid_channels, out_channels, (1, 1, 1))
        self.conv_w1 = (
            _Layer(in_channels, out_channels, (1, 1, 1), stride)
            if in_channels != out_channels
            else None
        )

    def forward(self, frames: Tensor, batch_size: int) -> Tensor:
        branch = self.conv_m3(
            self.conv_m2(self.conv_m1(frames, batch_size), batch_size), batch_size
        )
        return branch + (frames if self.conv_w1 is None else self.conv_w1(frames, batch_size))


class _Layer(nn.Module):
    def __init__(
        self, in_channels: int, out_channels: int, kernel: Triple, stride: Triple = (1, 1, 1)
    ) -> None:
        super().__init__()
        self.bn = nn.BatchNorm2d(in_channels, eps=BN_EPS)
        self.conv = FoldedConv(in_channels, out_channels, kernel, stride)

    def forward(self, frames: Tensor, batch_size: int) -> Tensor:
        return self.conv.convolve_folded(self.bn(frames).relu_(), batch_size)
