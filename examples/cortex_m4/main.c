/* Classifies the recordings in frames.bin. For each, that holds the number of frames and then the frames, as float32. */
#include <stdio.h>

#include "net.h"

static net_state state;

int main(void)
{
    FILE *frames = fopen("frames.bin", "rb"), *spikes = fopen("spikes.bin", "wb");
    if (!frames || !spikes) return 1;

    float steps;
    while (fread(&steps, sizeof steps, 1, frames)) {
        float frame[NET_INPUTS], input[NET_INPUTS], scores[NET_OUTPUTS], sums[NET_OUTPUTS] = {0};
        net_reset(&state);
        for (int t = 0; t < steps; t++) {
            if (!fread(frame, sizeof frame, 1, frames)) return 1; /* On a device, your front end makes it. */
            net_scale(frame, input);
            if (net_step(&state, input, scores)) return 1;
            for (int k = 0; k < NET_OUTPUTS; k++) sums[k] += scores[k];
            fwrite(state.neuron1_spikes, sizeof state.neuron1_spikes, 1, spikes);
            fwrite(state.neuron2_spikes, sizeof state.neuron2_spikes, 1, spikes);
        }
        int best = 0;
        for (int k = 1; k < NET_OUTPUTS; k++) best = sums[k] > sums[best] ? k : best;
        puts(net_classes[best]);
    }
    return fclose(spikes);
}
