_target_: lpp.scheduling.Vanilla
batch_size: 16
