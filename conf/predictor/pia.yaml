_target_: lpp.perception.pia.PerceptionInAdvance
unit: tokens # or words
