# @package experiment.routers.sglang
router: { _target_: lpp.cluster.CacheAware, threshold: 0.3, balance_abs: 32, balance_rel: 1.1 }
