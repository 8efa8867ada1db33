"""The rules from their papers' equations, in plain PyTorch, on a small convolutional network's parameters."""

import torch
import torch.nn.functional as F

LEAK, SLOPE, EPS = 0.75, 4.0, 1e-4


def surrogate(distance):
    return SLOPE * torch.sigmoid(SLOPE * distance) * torch.sigmoid(-SLOPE * distance)


def straight(value, like):
    """``value``, with the gradient of ``like``."""
    return value.detach() + (like - like.detach())


class Plain:
    """Convolution, norm, LIF, pool; the same without a pool; linear. ``running`` has each norm's mean and variance."""

    def __init__(self, model, per_step):
        self.values = {key: value.detach().clone().requires_grad_() for key, value in model.named_parameters()}
        self.per_step = per_step
        norms = model.neuron0.norm, model.neuron1.norm
        self.running = [[norm.running_mean.clone(), norm.running_var.clone()] for norm in norms]

    def synapse(self, layer, x):
        weight, bias = self.values[f"synapse{layer}.1.weight"], self.values.get(f"synapse{layer}.1.bias")
        if layer == 2:
            return F.linear(x.flatten(1), weight, bias)
        return F.conv2d(F.avg_pool2d(x, 2) if layer else x, weight, bias, padding=1)

    def normalize(self, layer, x, mean, var, step):
        """Without a ``step``, BNTT takes the mean of its scales."""
        weight, bias = (self.values.get(f"neuron{layer}.norm.{name}", x.new_zeros(1)) for name in ("weight", "bias"))
        if self.per_step:
            weight = weight.mean(0) if step is None else weight[step]
        return weight[:, None, None] * (x - mean) / (var + EPS).sqrt() + bias[:, None, None]

    def moments(self, x):
        return x.mean((0, 2, 3))[:, None, None], x.var((0, 2, 3), correction=0)[:, None, None]

    def current(self, layer, x, step):
        mean, var = self.moments(x)
        count = x.numel() / x.shape[1]
        for running, batch in zip(self.running[layer], (mean, var * count / (count - 1)), strict=True):
            row = running[step] if self.per_step else running
            row += 0.1 * (batch.detach().flatten() - row)
        return self.normalize(layer, x, mean, var, step), mean, var

    def online(self, sequence, labels, window=1, decay=None):
        """Truncated BPTT, which for a window of 1 is SLTT, and with a ``decay`` OTTT."""
        membranes, traces, outputs = [0, 0], [0, 0, 0], []
        for step, x in enumerate(sequence):
            for layer in range(3):
                y = self.synapse(layer, x)
                if decay is not None and layer:
                    traces[layer] = decay * traces[layer] + x.detach()
                    y = straight(y, self.synapse(layer, straight(traces[layer], x)))
                if layer < 2:
                    threshold = self.values[f"neuron{layer}.threshold"]
                    distance = (charge := LEAK * membranes[layer] + self.current(layer, y, step)[0]) - threshold
                    x = straight((distance > 0).double(), torch.sigmoid(SLOPE * distance))
                    membranes[layer] = charge - threshold * x.detach()
            outputs.append(y)
            if (step + 1) % window == 0 or step + 1 == len(sequence):
                piece = torch.stack(outputs[step - step % window :])
                (F.cross_entropy(piece.mean(0), labels) * len(piece) / len(sequence)).backward()
                membranes = [membrane.detach() for membrane in membranes]
        return torch.stack(outputs).detach()

    def rate(self, sequence, labels, reset, detached):
        steps, kept = sequence, []
        with torch.no_grad():
            for layer in range(2):
                threshold, membrane, rho, kappa, rows = self.values[f"neuron{layer}.threshold"], 0, 1, 0, []
                for step, x in enumerate(steps):
                    current, mean, var = self.current(layer, self.synapse(layer, x), step)
                    charge = LEAK * membrane + current
                    fired, sigma = (charge > threshold).double(), surrogate(charge - threshold)
                    by_input, by_threshold = rho * sigma, (kappa - 1) * sigma  # rho and kappa are the charge's
                    rows.append((fired, by_input, by_threshold, mean, var))
                    drop = 0 if detached else threshold if reset == "soft" else charge
                    if reset == "soft":
                        membrane, rho, kappa = charge - threshold * fired, rho, kappa - fired
                    else:
                        membrane, rho, kappa = charge * (1 - fired), rho * (1 - fired), kappa * (1 - fired)
                    rho, kappa = 1 + LEAK * (rho - drop * by_input), LEAK * (kappa - drop * by_threshold)
                columns = [torch.stack(column) for column in zip(*rows, strict=True)]
                steps = columns[0]
                kept.append([column.mean(0) for column in columns])
            outputs = torch.stack([self.synapse(2, x) for x in steps])
        x = sequence.mean(0)
        for layer, (rate, by_input, by_threshold, *statistics) in enumerate(kept):
            y = self.synapse(layer, x)
            current = self.normalize(layer, y, *map(straight, statistics, self.moments(y)), None)
            x = straight(rate, by_input * current + by_threshold * self.values[f"neuron{layer}.threshold"])
        F.cross_entropy(self.synapse(2, x), labels).backward()
        return outputs
