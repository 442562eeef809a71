_target_: lpp.perception.constant.Constant
