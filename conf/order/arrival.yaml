_target_: lpp.scheduling.ArrivalOrder
