_target_: lpp.scheduling.ShortestPredicted
