"""Each detector finds one rare kind of fault. `recorder.DETECTORS` lists them."""
