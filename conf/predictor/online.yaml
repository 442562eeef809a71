_target_: lpp.perception.online.Online
