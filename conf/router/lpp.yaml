# @package experiment.routers.lpp
router: { _target_: lpp.cluster.MarginalCost }
queue: { _target_: lpp.cluster.ShortestFirst }
lengths: predicted
