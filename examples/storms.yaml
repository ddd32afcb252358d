# A spherical U-Net on generated storms, which are no real weather. For your own, set data.train to a folder of .npz files.
recipe: segment
model: {name: sphere, depth: 3, width: 16, kernel_size: 3}
train:
  batch_size: 4
  epochs: 30
  lr: 1e-2
  warmup: 1 epoch
  evaluate_every: 1 epoch
  # Step decay: two points at one time are a jump.
  schedule: [[0, 1], [10 epochs, 1], [10 epochs, 0.5], [20 epochs, 0.5], [20 epochs, 0.25]]
checkpoints: {best: ap/cyclone}
handlers:
  reduce_on_plateau: {metric: ap/cyclone, factor: 0.5, patience: 2}
  early_stopping: {metric: ap/cyclone, patience: 5, min_delta: 0.001}
