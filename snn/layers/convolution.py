"""A convolution in the layout that the neurons' kernels use."""

from torch import Tensor, nn

from snn.ops.winograd.convolution import convolve, winograd_wins


class ChannelsLastConv2d(nn.Conv2d):
    """An ``nn.Conv2d`` on batches, whose output is channels-last. On the CPU it takes Winograd's method where it wins.

    The layout comes from the input, because ``torch.nn.utils.prune`` and its kin fail on a channels-last weight.
    """

    backend = "auto"
    """``reference`` keeps it to PyTorch's own convolution."""

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        geometry = (self.kernel_size, self.stride, self.padding, self.dilation, self.groups, self.padding_mode)
        usual = bias is None and geometry == ((3, 3), (1, 1), (1, 1), (1, 1), 1, "zeros")
        if usual and self.backend != "reference" and winograd_wins(input, weight):
            return convolve(input, weight)
        pixels = input.movedim(-3, -1)
        # Going through one axis sets every stride, also that of a single channel, which .contiguous() leaves alone.
        return super()._conv_forward(pixels.flatten().view(pixels.shape).movedim(-1, -3), weight, bias)
