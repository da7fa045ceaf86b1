stages:
  dldl:
    desc: Ablations of the target distribution, and the paper's protocol and network
    cmd: ageline study dldl
    deps:
      - data/dataset/faces/index.json
    params:
      - dldl
      - faces
      - scoring
      - studies
      - sources.lock.json: [face_models, code.study-dldl]
    wdir: ..
    outs:
      - studies/dldl.json: {cache: false}
    plots:
      - studies/dldl-targets.json: {cache: false, template: studies/lines.json, x: sigma_years, y: val_mae, title: dldl targets}

  dcp:
    desc: Ablations, the fraction of target labels, and the paper's network
    cmd: ageline study dcp
    deps:
      - data/dataset/faces/index.json
    params:
      - dcp
      - faces
      - scoring
      - studies
      - sources.lock.json: [face_models, code.study-dcp]
    wdir: ..
    outs:
      - studies/dcp.json: {cache: false}
    plots:
      - studies/dcp-shares.json: {cache: false, template: studies/lines.json, x: target_share, y: mae, title: dcp by share of labels}

  can:
    desc: The paper's protocol and optimizer, and ablations of the deep variant
    cmd: ageline study can
    deps:
      - data/dataset/faces/index.json
    params:
      - can
      - faces
      - scoring.min_groups
      - scoring.seed
      - studies.paper_epochs
      - sources.lock.json: [face_models, code.study-can]
    wdir: ..
    outs:
      - studies/can.json: {cache: false}

  dsn:
    desc: Each reward alone, other policy networks, and the settings that use other sources
    cmd: ageline study dsn
    deps:
      - data/dataset/summaries/index.json
    params:
      - dsn
      - scoring.min_groups
      - scoring.seed
      - sources.lock.json: [code.study-dsn]
    wdir: ..
    outs:
      - studies/dsn.json: {cache: false}

  aging:
    desc: Inversion of whole clips, the paper's reward, and other feature networks
    cmd: ageline study aging
    deps:
      - data/dataset/faces/index.json
      - data/dataset/clips/index.json
      - models/aging
      - models/dldl
    params:
      - aging.trial
      - aging.rivals
      - scoring.min_groups
      - scoring.seed
      - sources.lock.json: [code.study-aging]
    wdir: ..
    outs:
      - studies/aging.json: {cache: false}

  seeds:
    foreach:
      - can
      - aging
    do:
      desc: Measure the spread between seeds for `ageline diff`, where evaluation does not
      cmd: ageline study ${item} --seeds 3
      deps:
        - metrics/detail/${item}/scores.json
      wdir: ..
      outs:
        - studies/${item}-seeds.json: {cache: false}

  cross-dataset:
    foreach:
      - dldl
    do:
      desc: Train without each photo source in turn, and score on all
      cmd: ageline study ${item} --cross-dataset
      deps:
        - metrics/detail/${item}/scores.json
      wdir: ..
      outs:
        - studies/${item}-cross-dataset.json: {cache: false}
