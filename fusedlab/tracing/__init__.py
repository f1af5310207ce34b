"""Record who saves each tensor and who overwrites it, and turn that into findings."""
