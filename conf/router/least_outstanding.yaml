# @package experiment.routers.least_outstanding
router: { _target_: lpp.cluster.LeastOutstanding }
