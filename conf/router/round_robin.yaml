# @package experiment.routers.round_robin
router: { _target_: lpp.cluster.RoundRobin }
