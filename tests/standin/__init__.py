"""Two stand-in CUDA devices, for a machine that has no card.

Their tensors lie in host memory, so the numbers are real. Mixed devices are refused, CUDA's autocast rules apply,
Triton runs in its interpreter, and launches and synchronisations are counted. There is no cuDNN, NCCL or concurrency:
it shows that code is right about devices, not that it has run on a GPU.

    python -m tests.standin.run snn train device=cuda:1 model.width=0.0625 timesteps=2 data.train_limit=30
    python -m pytest -p tests.standin.plugin -m gpu tests/ops

``STANDIN_SM=7.5`` chooses the compute capability, and ``STANDIN_FREE`` the free bytes. With ``STANDIN_COMPILE=1``,
each launch also goes through Triton's compiler and launcher, to a mock of NVIDIA's driver.
"""
