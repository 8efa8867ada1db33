import snn


class Gated(snn.StepNeuron):
    def __init__(self, gain: float = 1.0, **options):
        super().__init__(**options)
        self.gain = gain

    def step(self, x, state, threshold, leak):
        charge = leak * state[0] + self.gain * x
        spikes = self.fire(charge, threshold)
        return spikes, charge, (self.discharge(charge, spikes, threshold),)
