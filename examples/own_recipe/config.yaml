recipe: spirals:build # found beside this file, or in the working directory
data:
  points: 2000
  arms: 3
model:
  width: 64
train:
  epochs: 10
  lr: 1e-2
checkpoints:
  best: accuracy
