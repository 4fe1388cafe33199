# Arguments of lightning.Trainer. The command line can set any other one too: trainer.max_time=00:01:00:00
accelerator: auto
devices: 1 # on each node; more than one means DDP
num_nodes: 1
accumulate_grad_batches: 1 # data.batch_size is divided among these and the devices
sync_batchnorm: false
precision: auto # bf16-mixed on a GPU, 32-true on the CPU
log_every_n_steps: 50
num_sanity_val_steps: 0
enable_model_summary: false
