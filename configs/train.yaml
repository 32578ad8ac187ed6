# Later presets win. A default that no preset changes lives in its constructor's signature.
defaults:
  - _self_
  - mixer: null
  - task: null
  - model: null
  - trainer: null
