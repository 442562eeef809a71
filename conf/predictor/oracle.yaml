_target_: lpp.perception.oracle.Oracle
target: exact
