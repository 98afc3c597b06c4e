info:
  name: tool
  slug: tool
  type: ANALYSIS
  sourceUrl: null
  shortDescription: Federated prediction of died. Not for clinical use.
  longDescription: null
config:
  hyperparams:
  - name: federated_rounds
    type: INTEGER
    description: Exchanges in all, set-up, calibration and evaluation included. Boosting
      is best at 60.
    default: '6'
    options: []
  - name: model
    type: CATEGORICAL
    description: The model family.
    default: Descent
    options:
    - Descent
    - logistic
    - svm
    - mlp
    - logistic-exact
    - forest
    - boosting
  - name: aggregator
    type: STRING
    description: A registered aggregator's name, or auto for the model's own.
    default: FAIR
    options: []
  - name: aggregator_options
    type: STRING
    description: 'KEY=VALUE pairs, such as: trim=2, client.lr=0.1'
    default: q=2
    options: []
  - name: seed
    type: INTEGER
    description: The same seed gives the same model.
    default: '0'
    options: []
  - name: intercept_shift
    type: FLOAT
    description: 'For a prediction: adapts the model to this clinic. Its training
      report gives the value.'
    default: '0.0'
    options: []
  - name: validation_share
    type: FLOAT
    description: The share of each clinic's patients held out for evaluation.
    default: '0.2'
    options: []
  - name: secure
    type: BOOLEAN
    description: Mask every payload, so that the coordinator sees only sums. Takes
      3 clinics and 3 more exchanges.
    default: 'false'
    options: []
  - name: epsilon
    type: FLOAT
    description: Differential privacy for each patient, such as 1; 0 is off. For logistic,
      with federated_rounds 45, and mlp, with 65; add 2 under secure.
    default: '0.0'
    options: []
  - name: delta
    type: FLOAT
    description: The delta of epsilon.
    default: 1e-06
    options: []
  input:
  - name: data
    type: CSV
    description: The clinic's table, with the columns of the tool's task.
    required: true
  output:
  - name: predictions
    type: CSV
    description: Each held-out or new row's probability.
    required: false
  - name: coefficients
    type: CSV
    description: Coefficients, odds ratios or feature importances.
    required: false
  - name: explanation
    type: HTML
    description: The global model against this clinic's own.
    required: false
  - name: report
    type: TEXT
    description: A short summary.
    required: false
