info:
  name: my-tool
  slug: my-tool
  type: ANALYSIS
  sourceUrl: null
  shortDescription: Federated prediction of 30-day readmission on US-130. Not for
    clinical use.
  longDescription: null
config:
  hyperparams:
  - name: federated_rounds
    type: INTEGER
    description: Exchanges in all, set-up, calibration and evaluation included. Boosting
      wants 500.
    default: '24'
    options: []
  - name: model
    type: CATEGORICAL
    description: The model family.
    default: logistic
    options:
    - logistic
    - svm
    - mlp
    - logistic-exact
    - forest
    - boosting
  - name: aggregator
    type: STRING
    description: A registered aggregator's name, or auto for the model's own.
    default: auto
    options: []
  - name: aggregator_options
    type: STRING
    description: 'KEY=VALUE pairs, such as: trim=2, client.lr=0.1'
    default: ''
    options: []
  - name: seed
    type: INTEGER
    description: The same seed gives the same model.
    default: '0'
    options: []
  - name: validation_share
    type: FLOAT
    description: The share of each clinic's patients held out for evaluation.
    default: '0.2'
    options: []
  input:
  - name: data
    type: CSV
    description: US-130 encounters, as UCI's table or the platform's export.
    required: true
  output:
  - name: predictions
    type: CSV
    description: Each held-out or new encounter's probability.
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
