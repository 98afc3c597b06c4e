# The SDK builds no app without one of these. A simulated clinic has no files to declare.
config: {hyperparams: [], input: [], output: []}
info:
  name: US-130 simulator
  slug: us130-simulator
  type: ANALYSIS
  sourceUrl: null
  shortDescription: One simulated clinic
  longDescription: null
