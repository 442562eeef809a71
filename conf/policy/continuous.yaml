_target_: lpp.scheduling.Continuous
