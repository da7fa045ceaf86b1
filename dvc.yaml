stages:
  scan:
    desc: Hash the sources and the code, which DVC cannot follow through links, URLs or a package
    cmd: ageline scan
    always_changed: true
    outs:
      - sources.lock.json: {cache: false, persist: true}

  build:
    desc: Collect, align, clean, validate and shard the sources
    cmd: ageline build
    params:
      - sources
      - download
      - faces
      - crop
      - clips
      - clean
      - split
      - shards
      - sources.lock.json: [sources, order, retries, face_models, code.build]
    outs:
      - data/dataset: {persist: true}
      - metrics/detail/dataset: {cache: false, persist: true}
    metrics:
      - metrics/dataset.json: {cache: false, persist: true}

  train-dldl:
    desc: Train age estimation by label distributions
    cmd: ageline train dldl
    deps:
      - data/dataset/faces/index.json
    params:
      - dldl
      - faces
      - sources.lock.json: [face_models, code.train-dldl]
    outs:
      - models/dldl
      - metrics/detail/dldl-curves: {cache: false}

  evaluate-dldl:
    desc: Score it on photos and clips, and list suspect labels
    cmd: ageline evaluate dldl
    deps:
      - data/dataset/faces/index.json
      - data/dataset/clips/index.json
      - data/dataset/rejects.parquet
      - models/dldl
    params:
      - scoring
      - sources.lock.json: [code.evaluate-dldl]
    outs:
      - data/suspects.parquet
      - data/predictions/dldl.parquet
      - metrics/detail/dldl: {cache: false}
    metrics:
      - metrics/dldl.json: {cache: false}

  train-dcp:
    desc: Train cross-population age estimation
    cmd: ageline train dcp
    deps:
      - data/dataset/faces/index.json
    params:
      - dcp
      - faces
      - sources.lock.json: [face_models, code.train-dcp]
    outs:
      - models/dcp
      - metrics/detail/dcp-curves: {cache: false}

  evaluate-dcp:
    desc: Score each transfer against its baselines
    cmd: ageline evaluate dcp
    deps:
      - data/dataset/faces/index.json
      - models/dcp
    params:
      - scoring
      - sources.lock.json: [code.evaluate-dcp]
    outs:
      - data/predictions/dcp.parquet
      - metrics/detail/dcp: {cache: false}
    metrics:
      - metrics/dcp.json: {cache: false}

  train-can:
    desc: Train cross-age face recognition
    cmd: ageline train can
    deps:
      - data/dataset/faces/index.json
    params:
      - can
      - faces
      - scoring.min_groups
      - sources.lock.json: [face_models, code.train-can]
    outs:
      - models/can
      - metrics/detail/can-curves: {cache: false}

  evaluate-can:
    desc: Score retrieval and verification on unseen people
    cmd: ageline evaluate can
    deps:
      - data/dataset/faces/index.json
      - models/can
    params:
      - can
      - faces
      - scoring.min_groups
      - scoring.seed
      - sources.lock.json: [face_models, code.evaluate-can]
    outs:
      - data/predictions/can.parquet
      - metrics/detail/can: {cache: false}
    metrics:
      - metrics/can.json: {cache: false}

  train-dsn:
    desc: Train video summarization
    cmd: ageline train dsn
    deps:
      - data/dataset/summaries/index.json
    params:
      - dsn
      - scoring.min_groups
      - sources.lock.json: [code.train-dsn]
    outs:
      - models/dsn
      - metrics/detail/dsn-curves: {cache: false}

  evaluate-dsn:
    desc: Score the summaries against the annotations
    cmd: ageline evaluate dsn
    deps:
      - data/dataset/summaries/index.json
      - models/dsn
    params:
      - scoring.min_groups
      - scoring.seed
      - sources.lock.json: [code.evaluate-dsn]
    outs:
      - data/predictions/dsn.parquet
      - metrics/detail/dsn: {cache: false}
    metrics:
      - metrics/dsn.json: {cache: false}

  train-aging:
    desc: Train face aging for photos and videos
    cmd: ageline train aging
    deps:
      - data/dataset/faces/index.json
      - data/dataset/clips/index.json
    params:
      - aging.sources
      - aging.preset
      - aging.seed
      - aging.synthesis
      - aging.policy
      - aging.fast
      - faces
      - sources.lock.json: [face_models, code.train-aging]
    outs:
      - models/aging
      - metrics/detail/aging-curves: {cache: false}

  evaluate-aging:
    desc: Age test faces, and score their age, identity and flicker
    cmd: ageline evaluate aging
    deps:
      - data/dataset/faces/index.json
      - data/dataset/clips/index.json
      - models/aging
      - models/dldl
    params:
      - aging.trial
      - scoring.min_groups
      - scoring.seed
      - sources.lock.json: [code.evaluate-aging]
    outs:
      - data/aging-strips
      - data/predictions/aging.parquet
      - metrics/detail/aging: {cache: false}
    metrics:
      - metrics/aging.json: {cache: false}

  predictions:
    foreach: ${predictions}
    do:
      desc: Score a table of ages from your own model
      cmd: ageline evaluate ${key}
      deps:
        - ${item}
        - data/dataset/faces/index.json
        - data/dataset/clips/index.json
        - data/dataset/rejects.parquet
      params:
        - scoring
        - sources.lock.json: [code.predictions]
      outs:
        - metrics/detail/${key}: {cache: false}
      metrics:
        - metrics/${key}.json: {cache: false}

  report:
    desc: Write the HTML report and each model's card
    cmd: ageline report
    deps:
      - data/dataset
      - data/suspects.parquet
      - data/aging-strips
      - metrics/detail
      - models/dldl
      - models/dcp
      - models/can
      - models/dsn
      - models/aging
    params:
      - methods
      - predictions
      - sources.lock.json: [code.report]
    outs:
      - data/report.html
      - models/dldl.md
      - models/dcp.md
      - models/can.md
      - models/dsn.md
      - models/aging.md

plots:
  - metrics/detail/dldl/by_age.json: {template: studies/lines.json, x: age, y: mae, title: dldl error by age}
  - metrics/detail/dcp/by_age.json: {template: studies/lines.json, x: age, y: mae, title: dcp error by age}
  - metrics/detail/dldl-curves/plots/metrics: {x: step}
  - metrics/detail/dcp-curves/plots/metrics: {x: step}
  - metrics/detail/can-curves/plots/metrics: {x: step}
  - metrics/detail/dsn-curves/plots/metrics: {x: step}
  - metrics/detail/aging-curves/plots/metrics: {x: step}
