# Termination messages as the launcher of release 0.3.0 encoded them.
messages:
- '{"cause":"WeightsOutOfMemory","message":"RuntimeError: example","secondary":false}'
- '{"cause":"CacheTooSmall","message":"RuntimeError: example","secondary":false}'
- '{"cause":"GraphCapture","message":"RuntimeError: example","secondary":false}'
- '{"cause":"HostMemory","message":"RuntimeError: example","secondary":false}'
- '{"cause":"LostCard","message":"RuntimeError: example","secondary":false}'
- '{"cause":"RefusedShape","message":"RuntimeError: example","secondary":false}'
- '{"cause":"Other","message":"RuntimeError: example","secondary":true}'
