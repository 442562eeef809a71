_target_: lpp.perception.po.PerceptionOnly
unit: tokens # or words
