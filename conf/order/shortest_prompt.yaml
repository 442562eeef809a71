_target_: lpp.scheduling.ShortestPrompt
