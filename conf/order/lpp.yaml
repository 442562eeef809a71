_target_: lpp.scheduling.Gittins
