_target_: lpp.scheduling.LengthAware
