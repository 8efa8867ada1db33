# The defaults of 0.1.0 and 0.2.0, for runs that recorded none. Only migrate.py reads this file. Never change it.
declared:
  all:
    seed: 0
    device: auto
    devices: []
    precision: auto
    backend: auto
    recompute: false
    compile: false
    cuda_graphs: false
    deterministic: false
    run_dir: null
    sweep_dir: null
    cell_names: long
    init_from: null
    init_skip: []
    finetune: null
    teacher: null
    image_shape: null
    data.root: data
    data.batch_size: 64
    data.val_fraction: 0.05
    data.split_seed: 0
    data.train_limit: null
    data.test_limit: null
    data.crop_padding: 0
    data.flip: false
    data.randaugment: 0
    data.randaugment_magnitude: 9
    data.cutout: 0
    data.mixup: 0.0
    data.cutmix: 0.0
    data.time_shift: 0
    data.event_drop: 0.0
    trainer.accumulate: 1
    trainer.clip_grad_norm: null
    trainer.ema_decay: null
    trainer.calibration_batches: 0
    trainer.train_only: []
    trainer.sync_norm: false
    trainer.log_every: 20
    trainer.checkpoint_minutes: 5
    trainer.measure_memory: false
    distill.weight: 1.0
    distill.temperature: 3.0
    distill.per_step: false
    neuron.per_channel: false
    neuron.per_step_threshold: false
    neuron.per_channel_leak: false
    neuron.inclusive: null
    surrogate.sharpness: null
    loss.rate_penalty: 0.0
  model=vgg9_bntt: {model.width: 1.0, model.dropout: 0.0, model.init_gain: null, model.readout_leak: 0.0}
  model=vgg11_bntt: {model.width: 1.0, model.dropout: 0.0, model.init_gain: null, model.readout_leak: 0.0}
  model=vgg16: {model.width: 1.0, model.dropout: 0.0, model.init_gain: null, model.readout_leak: 0.0}
  model=plif_net:
    model.width: 1.0
    model.channels: 256
    model.stages: [3, 3]
    model.hidden: 2048
    model.votes: sum
    model.dropout: 0.5
    model.init_gain: null
    model.readout_leak: 0.0
  model=fast_cnn: {model.width: 1.0, model.init_gain: null, model.readout_leak: 0.0}
  model=mlp:
    model.width: 1.0
    model.hidden: [512, 512]
    model.dropout: 0.0
    model.init_gain: null
    model.readout_leak: 0.0
    model.bias: null
    model.learn_readout_leak: null
    model.readout_unit_gain: null
  model=rsnn:
    model.width: 1.0
    model.hidden: [128]
    model.dropout: 0.0
    model.init_gain: null
    model.readout_leak: 0.9
    model.bias: null
    model.learn_readout_leak: null
    model.readout_unit_gain: null
  model=delay_mlp:
    model.width: 1.0
    model.hidden: [256, 256]
    model.dropout: 0.0
    model.init_gain: null
    model.readout_leak: 0.0
    model.bias: false
    model.learn_readout_leak: false
    model.readout_unit_gain: false
    model.max_delay: 24
    model.delay_readout: true
    model.learn_delays: true
    model.final_sigma: 0.5
    model.anneal_epochs: 0.25
  model=sew_resnet18: {model.width: 1.0, model.stem: auto, model.init_gain: null, model.readout_leak: 0.0}
  model=ms_resnet18: {model.width: 1.0, model.stem: auto, model.init_gain: null, model.readout_leak: 0.0}
  model=resnet19: {model.width: 1.0, model.stem_channels: 128, model.init_gain: null, model.readout_leak: 0.0}
  model=spikformer: {model.width: 1.0, model.depth: 4, model.heads: null, model.mlp_ratio: 4.0, model.patch_size: 4, model.attention_scale: 0.125,
    model.init_gain: null, model.readout_leak: 0.0}
  model=qkformer: {model.width: 1.0, model.depth: 4, model.heads: null, model.mlp_ratio: 4.0, model.attention_scale: 0.125,
    model.init_gain: null, model.readout_leak: 0.0}
  model=spike_driven_transformer: {model.width: 1.0, model.depth: 2, model.mlp_ratio: 4.0, model.patch_size: 4, model.init_gain: null,
    model.readout_leak: 0.0}
  neuron=lif: {neuron.threshold: 1.0, neuron.leak: 0.95, neuron.reset: soft, neuron.learn_threshold: true, neuron.learn_leak: false,
    neuron.min_threshold: 0.01, neuron.detach_reset: true, neuron.relative: true}
  neuron=if: {neuron.threshold: 1.0, neuron.reset: soft, neuron.learn_threshold: true, neuron.min_threshold: 0.01, neuron.detach_reset: true,
    neuron.relative: true}
  neuron=plif: {neuron.threshold: 1.0, neuron.tau: 2.0, neuron.reset: hard, neuron.learn_leak: true, neuron.learn_threshold: true,
    neuron.min_threshold: 0.01, neuron.detach_reset: true, neuron.relative: true}
  neuron=cuba_lif: {neuron.threshold: 1.0, neuron.synaptic_leak: 0.5, neuron.leak: 0.95, neuron.reset: soft, neuron.learn_threshold: true,
    neuron.learn_leak: false, neuron.min_threshold: 0.01, neuron.detach_reset: true, neuron.relative: true}
  neuron=ilif: {neuron.threshold: 1.0, neuron.max_spikes: 4, neuron.leak: 0.25, neuron.learn_threshold: false, neuron.learn_leak: false,
    neuron.min_threshold: 0.01, neuron.detach_reset: true}
  neuron=rlif: {neuron.threshold: 1.0, neuron.leak: 0.95, neuron.reset: soft, neuron.learn_threshold: true, neuron.learn_leak: false,
    neuron.min_threshold: 0.01, neuron.detach_reset: true, neuron.relative: true}
  neuron=relu: {neuron.inplace: false}
  neuron=leaky_relu: {neuron.slope: 0.01, neuron.learn_slope: true}
  neuron=step: {neuron.threshold: 0.5}
  neuron=quantized_relu: {neuron.clip: 6.0, neuron.bits: 8, neuron.inplace: false}
  neuron=topk_tanh: {neuron.keep: 1.0}
  neuron=qcfs: {neuron.threshold: 2.0, neuron.levels: 4, neuron.learn_threshold: true}
  neuron=converted: {neuron.source: null, neuron.learn_threshold: false}
  neuron=psn: {neuron.threshold: 1.0, neuron.learn_threshold: true, neuron.min_threshold: 0.01, neuron.relative: true}
  neuron=alif: {neuron.threshold: 1.0, neuron.adaptation: 0.2, neuron.adaptation_leak: 0.9, neuron.leak: 0.95, neuron.reset: soft,
    neuron.learn_threshold: true, neuron.learn_leak: false, neuron.min_threshold: 0.01, neuron.detach_reset: true, neuron.relative: true}
  neuron=adlif:
    neuron.threshold: 1.0
    neuron.input_gain: 10.0
    neuron.tau_u_range: [5.0, 25.0]
    neuron.tau_w_range: [30.0, 120.0]
    neuron.a_range: [0.0, 1.0]
    neuron.b_range: [0.0, 2.0]
    neuron.detach_reset: false
    neuron.learn_threshold: false
    neuron.min_threshold: 0.01
    neuron.relative: true
  neuron=se_adlif:
    neuron.threshold: 1.0
    neuron.input_gain: 10.0
    neuron.tau_u_range: [5.0, 25.0]
    neuron.tau_w_range: [60.0, 300.0]
    neuron.adaptation_gain: 120.0
    neuron.detach_reset: true
    neuron.learn_threshold: false
    neuron.min_threshold: 0.01
    neuron.relative: true
  neuron=brf:
    neuron.threshold: 1.0
    neuron.input_gain: 100.0
    neuron.dt: 0.01
    neuron.omega_range: [5.0, 10.0]
    neuron.damping_range: [2.0, 3.0]
    neuron.refractory_leak: 0.9
    neuron.learn_threshold: false
    neuron.min_threshold: 0.01
    neuron.relative: true
  neuron=izhikevich: {neuron.threshold: 30.0, neuron.input_gain: 200.0, neuron.dt: 0.25, neuron.a: 0.02, neuron.b: 0.2, neuron.c: -65.0,
    neuron.d: 6.0, neuron.detach_reset: true, neuron.learn_threshold: false, neuron.min_threshold: 0.01, neuron.relative: true}
  surrogate=triangle: {surrogate.scale: 0.3, surrogate.width: 1.0}
  surrogate=arctan: {surrogate.alpha: 2.0}
  surrogate=sigmoid: {surrogate.alpha: 4.0}
  surrogate=fast_sigmoid: {surrogate.slope: 5.0}
  surrogate=rectangle: {surrogate.width: 1.0}
  surrogate=gaussian: {surrogate.sigma: 0.5}
  surrogate=multi_gaussian: {surrogate.sigma: 0.5, surrogate.height: 0.15, surrogate.spread: 6.0}
  surrogate=superspike: {surrogate.beta: 10.0}
  surrogate=piecewise_exp: {surrogate.alpha: 2.0}
  surrogate=straight_through: {}
  norm=none: {}
  norm=bn: {norm.learn_scale: true, norm.eps: 1.0e-05, norm.momentum: 0.1}
  norm=bntt: {norm.learn_scale: true, norm.eps: 0.0001, norm.momentum: 0.1}
  norm=tdbn: {norm.alpha: 1.0, norm.threshold: null, norm.learn_scale: true, norm.eps: 1.0e-05, norm.momentum: 0.1}
  norm=tebn: {norm.learn_scale: true, norm.eps: 1.0e-05, norm.momentum: 0.1}
  norm=tab: {norm.learn_scale: true, norm.eps: 1.0e-05, norm.momentum: 0.1}
  encoder=direct: {}
  encoder=poisson: {encoder.rescale: 2.0}
  encoder=latency: {encoder.rescale: 2.0}
  encoder=delta: {encoder.threshold: 0.5}
  loss=cross_entropy: {loss.label_smoothing: 0.0}
  loss=max_cross_entropy: {loss.label_smoothing: 0.0}
  loss=tet: {loss.label_smoothing: 0.0, loss.mse_weight: 0.05, loss.target: 1.0}
  loss=mse: {loss.label_smoothing: 0.0}
  loss=squared_error: {}
  optimizer=adamw:
    optimizer.lr: 0.002
    optimizer.threshold_lr: null
    optimizer.weight_decay: 0.05
    optimizer.decay_norm_scales: false
    optimizer.betas: [0.9, 0.999]
    optimizer.eps: 1.0e-08
    optimizer.neuron_lr: null
    optimizer.delay_lr: null
  optimizer=muon:
    optimizer.lr: 0.002
    optimizer.threshold_lr: null
    optimizer.weight_decay: 0.05
    optimizer.decay_norm_scales: false
    optimizer.betas: [0.9, 0.999]
    optimizer.eps: 1.0e-08
    optimizer.conv_lr_factor: 5.0
    optimizer.neuron_lr: null
    optimizer.delay_lr: null
  optimizer=sgd: {optimizer.lr: 0.1, optimizer.threshold_lr: null, optimizer.weight_decay: 0.0001, optimizer.decay_norm_scales: false,
    optimizer.momentum: 0.9, optimizer.nesterov: false, optimizer.neuron_lr: null, optimizer.delay_lr: null}
  scheduler=constant: {}
  scheduler=step:
    scheduler.milestones: [0.5, 0.7, 0.9]
    scheduler.gamma: 0.1
  scheduler=cosine: {scheduler.warmup: 0.0}
  scheduler=onecycle: {scheduler.warmup: 0.1}
  task=classification: {}
  task=per_step: {task.ignore: -100, task.warmup_steps: 0}
  task=regression: {task.per_step: null, task.warmup_steps: 0}
  rule=bptt: {}
  rule=rate: {}
  rule=truncated: {rule.window: 2}
  rule=sltt: {}
  rule=ottt: {rule.decay: null}
  data=folder: {data.image_size: null, data.channels: null, data.test_fraction: 0.2}
  data=audio: {data.sample_rate: 16000, data.mels: 40, data.window_ms: 25.0, data.hop_ms: 10.0, data.normalize_peak: false,
    data.truncate: false, data.test_fraction: 0.2}
  data=spoken_digits: {data.test_speaker: null, data.sample_rate: 8000, data.mels: 40, data.window_ms: 32.0, data.hop_ms: 16.0,
    data.normalize_peak: false, data.truncate: false}
  data=cifar10: {}
  data=cifar100: {}
  data=csv: {data.sequence: null, data.features: null, data.target: null, data.time: null, data.split: null, data.test_fraction: 0.2,
    data.decimal: auto, data.encoding: utf-8}
  data=nmnist: {data.bin_by: time, data.downsample: 1, data.bin_ms: null}
  data=torchvision: {data.options: null, data.image_size: null, data.channels: null, data.test_fraction: 0.2}
  data=tonic: {data.options: null, data.bin_by: time, data.downsample: 1, data.test_fraction: 0.2, data.bin_ms: null}
  data=mnist: {}
  data=fashion_sample: {}
  data=fashion_mnist: {}
  data=arrays: {data.layout: auto, data.max_gib: 16.0}
  data=qtdb: {}
files:
  all: {model: vgg9_bntt, norm: bntt, data: fashion_sample, neuron: lif, surrogate: triangle, encoder: direct, loss: cross_entropy,
    optimizer: muon, scheduler: onecycle, task: classification, rule: bptt, experiment: null, timesteps: 4, trainer.epochs: 10}
  data=arrays: {data.name: arrays, data.batch_size: 32, trainer.epochs: 20}
  data=audio: {model: rsnn, norm: bn, data.name: audio, data.batch_size: 32, timesteps: 500, trainer.epochs: 20}
  data=cifar10: {data.name: cifar10, data.crop_padding: 4, data.flip: true, trainer.epochs: 100}
  data=cifar100: {data.name: cifar100, data.crop_padding: 4, data.flip: true, trainer.epochs: 100}
  data=cifar10_dvs: {data.name: tonic, data.dataset: CIFAR10DVS, data.test_fraction: 0.1, data.batch_size: 16, data.crop_padding: 4,
    data.flip: true, trainer.epochs: 60}
  data=csv: {model: rsnn, norm: bn, data.name: csv, data.batch_size: 32, timesteps: 100, trainer.epochs: 20}
  data=dvs_gesture: {data.name: tonic, data.dataset: DVSGesture, data.batch_size: 16, data.crop_padding: 4, trainer.epochs: 60}
  data=fashion_mnist: {data.name: fashion_mnist, data.crop_padding: 2, data.flip: true, trainer.epochs: 20}
  data=fashion_sample: {data.name: fashion_sample, data.batch_size: 32, trainer.epochs: 2}
  data=folder: {data.name: folder, data.batch_size: 32, trainer.epochs: 20}
  data=mnist: {data.name: mnist, trainer.epochs: 10}
  data=nmnist: {data.name: nmnist, data.batch_size: 32, data.crop_padding: 2, trainer.epochs: 20}
  data=qtdb: {model: rsnn, norm: bn, data.name: qtdb, data.batch_size: 32, timesteps: 1300, trainer.epochs: 20}
  data=shd: {data.name: tonic, data.dataset: SHD, data.batch_size: 64, trainer.epochs: 50}
  data=spoken_digits: {model: rsnn, norm: bn, data.name: spoken_digits, data.batch_size: 32, timesteps: 143, trainer.epochs: 20}
  data=tonic:
    data.name: tonic
    data.dataset: NMNIST
    data.options: {}
    data.batch_size: 32
    trainer.epochs: 20
  data=torchvision:
    data.name: torchvision
    data.dataset: KMNIST
    data.options: {}
    trainer.epochs: 20
  encoder=delta: {encoder.name: delta}
  encoder=direct: {encoder.name: direct}
  encoder=latency: {encoder.name: latency}
  encoder=poisson: {encoder.name: poisson}
  experiment=bntt_cifar10: {model: vgg9_bntt, data: cifar10, encoder: poisson, optimizer: sgd_bntt, scheduler: step, timesteps: 25,
    model.init_gain: 2.0, neuron.leak: 0.95, neuron.learn_threshold: false, loss.label_smoothing: 0.0, data.batch_size: 256,
    trainer.epochs: 100}
  experiment=bntt_cifar100: {model: vgg11_bntt, data: cifar100, encoder: poisson, optimizer: sgd_bntt, scheduler: step, timesteps: 30,
    model.init_gain: 2.0, neuron.leak: 0.99, neuron.learn_threshold: false, loss.label_smoothing: 0.0, data.batch_size: 128,
    trainer.epochs: 100}
  experiment=cifar10: {data: cifar10, optimizer: muon, model.width: 0.5, data.batch_size: 128, data.cutout: 8, optimizer.weight_decay: 0.1,
    scheduler.warmup: 0.05, trainer.epochs: 28}
  experiment=cifar100:
    model: fast_cnn
    norm: bn
    data: cifar100
    neuron: ilif
    timesteps: 1
    precision: fp32
    neuron.threshold: 0.75
    data.batch_size: 256
    loss.label_smoothing: 0.2
    optimizer.lr: 0.01
    optimizer.conv_lr_factor: 3.0
    optimizer.weight_decay: 0.15
    optimizer.betas: [0.8, 0.99]
    trainer.epochs: 18
  experiment=cifar10_fast:
    model: fast_cnn
    norm: bn
    data: cifar10
    neuron: ilif
    timesteps: 1
    precision: fp32
    neuron.threshold: 0.75
    data.batch_size: 256
    data.crop_padding: 2
    loss.label_smoothing: 0.1
    optimizer.lr: 0.01
    optimizer.conv_lr_factor: 3.0
    optimizer.weight_decay: 0.15
    optimizer.betas: [0.8, 0.99]
    trainer.epochs: 18
  experiment=deployable: {norm: tdbn, neuron.reset: hard}
  experiment=ecg:
    model: rsnn
    data: qtdb
    neuron: se_adlif
    surrogate: superspike
    norm: none
    optimizer: adamw
    task: per_step
    model.hidden: [64, 64]
    model.dropout: 0.1
    model.bias: true
    model.init_gain: 3
    model.readout_leak: 0.85
    model.learn_readout_leak: true
    model.readout_unit_gain: true
    neuron.input_gain: 4
    loss.label_smoothing: 0
    data.batch_size: 32
    data.val_fraction: 0.1
    optimizer.lr: 0.02
    optimizer.weight_decay: 0
    trainer.epochs: 60
    trainer.clip_grad_norm: 1.5
  experiment=fashion_mnist: {data: fashion_mnist, optimizer: muon, model.width: 0.5, data.batch_size: 128, data.crop_padding: 1,
    optimizer.weight_decay: 0.1, scheduler.warmup: 0.05, trainer.epochs: 15}
  experiment=spikformer: {model: spikformer, norm: bn, neuron: plif, surrogate: sigmoid, neuron.learn_leak: false, neuron.learn_threshold: false,
    neuron.inclusive: true, neuron.relative: false}
  experiment=spoken_digits:
    model: delay_mlp
    data: spoken_digits
    surrogate: arctan
    norm: bn
    optimizer: adamw
    model.hidden: [128, 128]
    model.dropout: 0.1
    model.max_delay: 8
    model.delay_readout: false
    neuron.leak: 0.5
    optimizer.lr: 0.005
    trainer.epochs: 20
  experiment=thresholds: {optimizer: adamw, model.width: 0.125, scheduler.warmup: 0.3}
  loss=cross_entropy: {loss.name: cross_entropy, loss.label_smoothing: 0.1}
  loss=max_cross_entropy: {loss.name: max_cross_entropy, loss.label_smoothing: 0.1}
  loss=mse: {loss.name: mse}
  loss=squared_error: {loss.name: squared_error}
  loss=tet: {loss.name: tet, loss.label_smoothing: 0.1}
  model=delay_mlp: {model.name: delay_mlp}
  model=fast_cnn: {model.name: fast_cnn}
  model=mlp: {model.name: mlp}
  model=ms_resnet18: {model.name: ms_resnet18}
  model=plif_net: {model.name: plif_net}
  model=qkformer: {model.name: qkformer}
  model=resnet19: {model.name: resnet19}
  model=rsnn: {model.name: rsnn}
  model=sew_resnet18: {model.name: sew_resnet18}
  model=spike_driven_transformer: {model.name: spike_driven_transformer}
  model=spikformer: {model.name: spikformer}
  model=vgg11_bntt: {model.name: vgg11_bntt}
  model=vgg16: {model.name: vgg16}
  model=vgg9_bntt: {model.name: vgg9_bntt}
  neuron=adlif: {neuron.name: adlif}
  neuron=alif: {neuron.name: alif}
  neuron=brf: {neuron.name: brf}
  neuron=converted: {norm: none, neuron.name: converted}
  neuron=cuba_lif: {neuron.name: cuba_lif}
  neuron=if: {neuron.name: if}
  neuron=ilif: {neuron.name: ilif}
  neuron=izhikevich: {neuron.name: izhikevich}
  neuron=leaky_relu: {timesteps: 1, neuron.name: leaky_relu}
  neuron=lif: {neuron.name: lif}
  neuron=plif: {neuron.name: plif}
  neuron=psn: {neuron.name: psn}
  neuron=qcfs: {timesteps: 1, neuron.name: qcfs}
  neuron=quantized_relu: {timesteps: 1, neuron.name: quantized_relu}
  neuron=relu: {timesteps: 1, neuron.name: relu}
  neuron=rlif: {neuron.name: rlif}
  neuron=se_adlif: {neuron.name: se_adlif}
  neuron=step: {timesteps: 1, neuron.name: step}
  neuron=topk_tanh: {timesteps: 1, neuron.name: topk_tanh}
  norm=bn: {norm.name: bn}
  norm=bntt: {norm.name: bntt}
  norm=none: {norm.name: none}
  norm=tab: {norm.name: tab}
  norm=tdbn: {norm.name: tdbn}
  norm=tebn: {norm.name: tebn}
  optimizer=adamw: {optimizer.name: adamw}
  optimizer=muon: {optimizer.name: muon}
  optimizer=sgd: {optimizer.name: sgd}
  optimizer=sgd_bntt: {optimizer.name: sgd, optimizer.lr: 0.3, optimizer.decay_norm_scales: true}
  rule=bptt: {rule.name: bptt}
  rule=ottt: {rule.name: ottt}
  rule=rate: {rule.name: rate}
  rule=sltt: {rule.name: sltt}
  rule=truncated: {rule.name: truncated}
  scheduler=constant: {scheduler.name: constant}
  scheduler=cosine: {scheduler.name: cosine}
  scheduler=onecycle: {scheduler.name: onecycle}
  scheduler=step: {scheduler.name: step}
  surrogate=arctan: {surrogate.name: arctan}
  surrogate=fast_sigmoid: {surrogate.name: fast_sigmoid}
  surrogate=gaussian: {surrogate.name: gaussian}
  surrogate=multi_gaussian: {surrogate.name: multi_gaussian}
  surrogate=piecewise_exp: {surrogate.name: piecewise_exp}
  surrogate=rectangle: {surrogate.name: rectangle}
  surrogate=sigmoid: {surrogate.name: sigmoid}
  surrogate=straight_through: {surrogate.name: straight_through}
  surrogate=superspike: {surrogate.name: superspike}
  surrogate=triangle: {surrogate.name: triangle}
  task=classification: {task.name: classification}
  task=per_step: {task.name: per_step}
  task=regression: {loss: squared_error, task.name: regression}
