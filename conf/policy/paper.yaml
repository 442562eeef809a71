_target_: lpp.scheduling.SequenceScheduling
batch_size: 16
group_size: 256
binning: true
fcr: true
vbs: true
cell: 50
