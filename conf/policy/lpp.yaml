_target_: lpp.scheduling.LengthAware
lookahead: 6
paused_share: 0.6
quantum: 8
