_target_: lpp.scheduling.LeastServed
