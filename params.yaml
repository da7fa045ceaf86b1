# Data sources by name; add one with `ageline add NAME PATH`. Of two copies, the earlier source's is kept.
sources:
  agfw: {kind: agfw, path: data/raw/AGFW_cropped.zip, optional: true}
  fgnet: {kind: fgnet, path: data/raw/FGNET.zip, url: "http://yanweifu.github.io/FG_NET_data/FGNET.zip"}
  utkface: {kind: utkface, path: data/raw/UTKFace.tar.gz, optional: true}
  clips: {kind: interviews, path: data/raw/clips/clips.csv, optional: true}
  tvsum: {kind: tvsum, path: data/raw/tvsum, optional: true}
  summe: {kind: eccv16, path: data/raw/summe14.h5, f_score_by: max, optional: true}

methods: ["dldl", "dcp", "can", "dsn", "aging"]  # The methods to train and score, built-in or your own. After a change, run `ageline upgrade`.

predictions: {}  # Tables of ages from your own models, as `name: path`. `dvc repro` scores each into `metrics/<name>.json`.

download:  # Limits and endpoints for downloading videos and photos.
  max_height: 720  # Maximum video height in pixels; where a site offers several formats, the best within it is downloaded.
  max_mb: 1000.0  # Maximum size of a video download in megabytes; a larger video is rejected.
  max_minutes: 20.0  # Timeout of one video download in minutes; an unfinished download resumes in the next build.
  pause_s: null  # Minimum interval in seconds between requests to one video site; null is 6, or 0 for a loopback host.
  retries: 2  # Number of retries of a request after a transient failure; 0 disables retries.
  cookies: null  # Path of a cookies.txt for sites that need a login (keep it out of Git); null loads no cookies.
  search: https://www.youtube.com/results?search_query={query}  # Video search URL with a `{query}` placeholder; yt-dlp must be able to read the page as a playlist.
  results: 5  # Number of search results to pin and try for each query.
  wikipedia: https://en.wikipedia.org/w/api.php  # URL of the MediaWiki API that provides the reference photo of a person whose video is searched for.
  photo_max_mb: 32.0  # Maximum size of a photo in a URL list, in megabytes; a larger photo is rejected.
  photo_max_s: 60.0  # Timeout of one photo download in seconds, including its redirects.
  connections: 64  # Maximum number of concurrent photo downloads across all hosts.
  host_connections: 4  # Maximum number of concurrent photo downloads from one host.
  host_requests_per_s: null  # Maximum photo requests per second per host; null is 10 (no limit on loopback). robots.txt may lower it.

faces:  # Face detection and the face embedding network.
  backend: insightface  # Face backend: `insightface` detects faces; `supplied` uses each source's landmarks and a timm network.
  pack: buffalo_sc  # Name of the insightface model pack (licensed for non-commercial research only).
  pack_sha256: null  # Expected SHA-256 of the downloaded model pack's zip; null uses the built-in checksum for `buffalo_sc`.
  network: resnet18.a1_in1k  # Name of the timm network that the `supplied` backend uses.
  detect_px: [160, 640, 2048]  # Detector input sizes in pixels, tried in ascending order until a face is detected reliably.
  min_score: 0.5  # Minimum detector score, 0 to 1, for a detection to count as a face.
  rival_share: 0.5  # Size of a second face, as a fraction of the largest face's size, from which the label is ambiguous.

crop:  # Geometry and encoding of the stored face crops.
  size_px: 224  # Side length of the stored square crop, in pixels.
  margin: 0.136  # Margin added to each side of insightface's standard crop, as a fraction of that crop's side length.
  jpeg_quality: 95  # JPEG quality of the stored crop, 50 to 100.

clips:  # Extraction of face clips from videos.
  frames: 200  # Number of consecutive frames in a clip. Shorter face tracks are never padded or joined.
  per_video: 1  # Maximum number of clips to extract from one video.
  min_reference_cosine: 0.3  # Minimum cosine similarity, -1 to 1, between a clip's face and the most similar of its reference photos.

clean:  # Quality thresholds and duplicate removal.
  min_face_px: 24.0  # Minimum face size (square root of the box area), in pixels of the original; smaller is `too_small`.
  min_sharpness: 0.09  # Minimum sharpness of a face (fine detail divided by contrast); lower is rejected as `blurred`.
  min_luminance: 20.0  # Minimum mean gray level of a face, 0 to 255; lower is rejected as `underexposed`.
  max_cut_share: 0.1  # Maximum fraction of a face's brows-to-lips region outside the photo; more is rejected as `cut_off`.
  remove_duplicates: true  # Whether to reject duplicates; if false, all copies are kept and assigned to one group.

split:  # Assignment of groups (a person's samples and their near-duplicates) to splits and folds.
  seed: 0  # Seed of the hash that assigns groups to splits and folds.
  val: 0.1  # Fraction of groups in the validation split, on which settings and epochs are selected.
  test: 0.1  # Fraction of groups in the test split, which is used only for scoring.
  folds: 5  # Number of cross-validation folds, which score a source with fewer groups than `scoring.min_groups`.

shards:  # Sizes of the WebDataset shards.
  samples: 1000  # Target number of photos per shard; a shard holds between half of this and about this many.
  clips: 32  # Target number of clips or annotated videos per shard; a shard holds between half and about this many.

scoring:  # Evaluation settings that all methods share.
  age_groups: [0, 5, 10, 15, 20, 25, 30, 35, 40, 45, 50, 55, 60]  # Lowest age in years of each F-score age group. The default is AGFW's groups, extended to ages under 10.
  min_groups: 200  # Minimum number of groups to score a source on its test split; a smaller source is cross-validated.
  seed: 0  # Random seed of the bootstrap that computes each 95% confidence interval.

dldl:  # Age estimation, based on Zhang, Zhang and Geng, Frontiers of Computer Science 2021.
  sources: null  # Names of the sources to train on; the others are only scored. null trains on all sources.
  network: face  # Backbone: `face` (the face backend's network), a timm model name, or `three-conv` (trained from scratch).
  input_px: null  # Input size in pixels of a backbone other than `face`; null uses the backbone's default size.
  layers: [[0.33, 0], [0.33, 1], [0.5, 1], [0.58, 0], [0.67, 1], [0.83, 0], [0.83, 1], [0.92, 1], [1.0, 0], [1.0, 3]]  # Feature layers, each as [relative depth 0 to 1, side of the average-pooling grid]; side 0 is max pooling.
  tuned_share: 0.0  # Fraction of the backbone's layers to fine-tune, from the output end; 0 freezes it and caches its features.
  augmentation: 1.0  # Strength of random rotation, translation and color jitter in fine-tuning; 0 leaves only mirroring.
  hidden: 256  # Number of units in the head's hidden layer; 0 omits the layer.
  dropout: 0.4  # Dropout probability on the backbone's features; the head's hidden layer uses half of it.
  optimiser: adamw  # Optimizer: `adamw`, or `sgd` with momentum 0.9. Both use a warm-up followed by cosine decay.
  seed: 0  # Random seed for weight initialization and training.
  epochs: 12  # Number of training epochs; the epoch with the lowest validation error is kept.
  batch_size: null  # Samples per step, reduced to give an epoch 16 steps; null is 256 on cached features and 32 on pixels.
  learning_rate: 0.001  # Peak learning rate of the head, and of a backbone that is trained from scratch.
  backbone_rate: 0.1  # Learning rate for fine-tuning a pretrained backbone, as a fraction of the head's learning rate.
  weight_decay: 2.0  # Weight decay of the head's parameters; the backbone has none.
  preset: null  # `paper` (Inception-v4 at 224 px, fully fine-tuned) overrides each setting at its default; null is no preset.
  members: 4  # Number of networks in the ensemble, each with its own seed; their distributions are averaged.
  shape: gaussian  # Shape of the target distribution around each age label: `gaussian` or `triangle`.
  sigma_years: 3.0  # Standard deviation of the target distribution before truncation, in years; 0 gives a one-hot target.
  cut_years: 5.0  # Distance from the label, in years, beyond which the target distribution is zero; null disables truncation.
  expectation_weight: 0.05  # Weight of DLDL-v2's loss on the error of the expected age; 0 uses only the KL loss.
  tuning_rate: 0.0003  # Peak learning rate for fine-tuning a trained network on the cross-validation folds of a small source.
  coverage: 0.9  # Fraction of validation ages that the prediction intervals are calibrated to contain.

dcp:  # Cross-population age estimation, based on Li et al., CVPR 2018.
  sources: null  # Names of the sources to train on; the others are only scored. null trains on all sources.
  network: face  # Backbone: `face` (the face backend's network), a timm model name, or `three-conv` (trained from scratch).
  input_px: null  # Input size in pixels of a backbone other than `face`; null uses the backbone's default size.
  layers: [[0.33, 0], [0.33, 1], [0.5, 1], [0.58, 0], [0.67, 1], [0.83, 0], [0.83, 1], [0.92, 1], [1.0, 0], [1.0, 3]]  # Feature layers, each as [relative depth 0 to 1, side of the average-pooling grid]; side 0 is max pooling.
  tuned_share: 0.0  # Fraction of the backbone's layers to fine-tune, from the output end; 0 freezes it and caches its features.
  augmentation: 1.0  # Strength of random rotation, translation and color jitter in fine-tuning; 0 leaves only mirroring.
  hidden: 256  # Number of units in the head's hidden layer, in which the populations are aligned.
  dropout: 0.4  # Dropout probability on the backbone's features; the head's hidden layer uses half of it.
  optimiser: adamw  # Optimizer: `adamw`, or `sgd` with momentum 0.9. Both use a warm-up followed by cosine decay.
  seed: 0  # Random seed for weight initialization and training.
  epochs: 12  # Number of training epochs; the epoch with the lowest validation error is kept.
  batch_size: null  # Samples per step, reduced to give an epoch 16 steps; null is 256 on cached features and 32 on pixels.
  learning_rate: 0.001  # Peak learning rate of the head, and of a backbone that is trained from scratch.
  backbone_rate: 0.1  # Learning rate for fine-tuning a pretrained backbone, as a fraction of the head's learning rate.
  weight_decay: 2.0  # Weight decay of the head's parameters; the backbone has none.
  transfers:  # Transfers by name; `source` and `target` each filter by source, gender or population (a value or a list).
    white_to_black: {"source": {"population": "white"}, "target": {"population": "black"}}
    white_to_asian: {"source": {"population": "white"}, "target": {"population": "asian"}}
    male_to_female: {"source": {"gender": "male"}, "target": {"gender": "female"}}
  target_share: 0.05  # Fraction of the target population's labels that may be used; a quarter of those are for validation.
  repeats: 3  # Number of evaluation seeds, each with its own sample of target labels; scores are averaged over them.
  trials: [1.0, 0.3]  # Learning rate multipliers that each compared method tries; the best on target validation labels is kept.
  tuning_rate: 0.0003  # Peak learning rate of the second (alignment) stage, and of the fine-tuning baseline.
  cost_power: 0.0  # Exponent of a threshold's distance from the age in the ranking loss; 0 gives equal costs, the paper uses 1.
  alignment_weight: 3.0  # Weight of the pairwise alignment loss relative to the ranking loss; 0 disables it.
  margin: 1.0  # Squared distance up to which the alignment loss separates unit-length features of different ages.
  tau: 50.0  # Scale in squared years of a pair's repulsion weight, 1 - exp(-gap² / tau); 0 weights all age gaps equally.
  self_training_epochs: 4  # Number of epochs of a third stage that also trains on unlabeled target faces; 0 skips it, as in the paper.

can:  # Cross-age recognition, based on Xu, Liu and Ye, Neurocomputing 2017.
  sources: null  # Names of the sources to train on; the others are only scored. null trains on all sources.
  seed: 0  # Random seed for weight initialization and training.
  most_photos: 20000  # Maximum number of photos to train one model on; a larger data set is subsampled by person.
  pixels:  # The variant whose input is the paper's 35×32 grayscale image.
    identity: 2100  # Number of units in the identity code of the autoencoders' hidden layer.
    age: 600  # Number of units in the age code of the autoencoders' hidden layer.
    noise: 300  # Number of units in the noise code of the autoencoders' hidden layer.
    bridge: 500  # Number of hidden units in each bridge network, which ages or de-ages an age code.
    max_gap_years: 20.0  # Maximum age gap in years between the two photos of one person in a training pair.
    identity_weight: 1.0  # Weight of the distance between a pair's identity codes in the transfer loss, whose other terms have 1.
    split_weight: 0.0  # Weight of the loss that puts age in the age code, not the identity code; 0 disables it, as in the paper.
    optimiser: adam  # Optimizer: `adam` with warm-up and decay, or the paper's `sgd` with momentum 0.9.
    learning_rate: 0.001  # Learning rate of the autoencoders; with `adam`, its peak value.
    batch_size: 128  # Number of photo pairs per training step.
    epochs: 8  # Number of training epochs, each pairing every photo once; the best epoch on validation people is kept.
    pca: 400  # Number of principal components of the identity code that PCA keeps.
    lda: 100  # Number of dimensions that LDA keeps, capped at the number of people minus 1; null keeps all dimensions.
    shrinkage: 0.1  # LDA regularization added to each within-person variance, as a multiple of the mean of those variances.
    power: 0.5  # Whitening exponent: each dimension is divided by its within-person variance to this power; LDA uses 0.5.
    age_aware: false  # Whether to calibrate a pair's cosine by its two estimated ages; true trains once per validation fold.
  deep:  # The variant whose input is the face network's embedding.
    identity: 512  # Number of units in the identity code of the autoencoders' hidden layer.
    age: 512  # Number of units in the age code of the autoencoders' hidden layer.
    noise: 32  # Number of units in the noise code of the autoencoders' hidden layer.
    bridge: 64  # Number of hidden units in each bridge network, which ages or de-ages an age code.
    max_gap_years: 70.0  # Maximum age gap in years between the two photos of one person in a training pair.
    identity_weight: 10.0  # Weight of the distance between a pair's identity codes in the transfer loss, whose other terms have 1.
    split_weight: 100.0  # Weight of the loss that puts age in the age code, not the identity code; 0 disables it, as in the paper.
    optimiser: adam  # Optimizer: `adam` with warm-up and decay, or the paper's `sgd` with momentum 0.9.
    learning_rate: 0.001  # Learning rate of the autoencoders; with `adam`, its peak value.
    batch_size: 128  # Number of photo pairs per training step.
    epochs: 8  # Number of training epochs, each pairing every photo once; the best epoch on validation people is kept.
    pca: 512  # Number of principal components of the identity code that PCA keeps.
    lda: null  # Number of dimensions that LDA keeps, capped at the number of people minus 1; null keeps all dimensions.
    shrinkage: 3.0  # LDA regularization added to each within-person variance, as a multiple of the mean of those variances.
    power: 1.0  # Whitening exponent: each dimension is divided by its within-person variance to this power; LDA uses 0.5.
    age_aware: true  # Whether to calibrate a pair's cosine by its two estimated ages; true trains once per validation fold.

dsn:  # Video summarization, based on Zhou, Qiao and Xiang, AAAI 2018.
  sources: null  # Names of the sources to train on; the others are only scored. null trains on all sources.
  network: vit_small_patch14_dinov2.lvd142m  # Name of the timm network that extracts frame features; unused for a source that supplies its own features.
  input_px: 112  # Input size of the feature network, in pixels; null uses the network's default size.
  setting: canonical  # Training data for a source: itself (`canonical`), all sources (`augmented`) or only the others (`transfer`).
  share: 0.15  # Maximum length of a summary, as a fraction of the video's length.
  cut_cost: 0.35  # Penalty per cut in shot detection, for sources without shot boundaries; higher values give longer shots.
  seed: 0  # Random seed for weight initialization and training.
  paper:  # The variant that reproduces DR-DSN as published.
    cell: lstm  # Cell type of the policy's bidirectional recurrent layer: `lstm` or `gru`; null omits the layer.
    hidden: 256  # Number of units per direction in the recurrent layer; unused if `cell` is null.
    window: 64  # Maximum length in frames of the windows that training runs in parallel; null runs whole videos, as in scoring.
    context: false  # Whether to center and smooth the features over time, and append each frame's novelty and position.
    diversity: 1.0  # Weight of the reward for dissimilarity between the selected frames; 0 disables it.
    representativeness: 1.0  # Weight of the reward for every frame having a similar selected frame; 0 disables it.
    keyframes: 0.0  # Weight of the supervised loss on annotated keyframes; 0 disables it, and 1 is the paper's supervised variant.
    novelty: 0.0  # Weight of the reward for selecting frames that differ from their nearest neighbors; 0 disables it.
    middle: 0.0  # Weight of the reward for selecting frames near the middle of the video; 0 disables it.
    ratings: 0.0  # Weight of the reward for selecting frames that the source's annotators rated highly; 0 disables it.
    near_frames: 20  # Distance in frames beyond which the diversity reward treats a pair as dissimilar; null compares all pairs.
    episodes: 5  # Number of summaries sampled per training step for the diversity and representativeness rewards.
    epochs: 60  # Maximum number of training epochs; the epoch with the best validation score is kept.
    patience: 5  # Number of epochs without a better validation score before training stops; null disables early stopping.
    chosen_by: f_score  # Validation metric that selects the epoch to keep: `f_score` or `spearman`.
    learning_rate: 1e-05  # Learning rate of the policy; if `annealed` is true, its peak value.
    annealed: false  # Whether the learning rate has a warm-up followed by cosine decay; false keeps it constant.
    weight_decay: 1e-05  # Weight decay (L2 penalty) of the policy's parameters.
    members: 1  # Number of policies in the ensemble, each with a different validation fold; their scores are averaged.
  unsupervised:  # The tuned variant that trains without labels, and uses them only to select the epoch.
    cell: null  # Cell type of the policy's bidirectional recurrent layer: `lstm` or `gru`; null omits the layer.
    hidden: 256  # Number of units per direction in the recurrent layer; unused if `cell` is null.
    window: null  # Maximum length in frames of the windows that training runs in parallel; null runs whole videos, as in scoring.
    context: true  # Whether to center and smooth the features over time, and append each frame's novelty and position.
    diversity: 0.0  # Weight of the reward for dissimilarity between the selected frames; 0 disables it.
    representativeness: 0.0  # Weight of the reward for every frame having a similar selected frame; 0 disables it.
    keyframes: 0.0  # Weight of the supervised loss on annotated keyframes; 0 disables it, and 1 is the paper's supervised variant.
    novelty: 1.0  # Weight of the reward for selecting frames that differ from their nearest neighbors; 0 disables it.
    middle: 0.5  # Weight of the reward for selecting frames near the middle of the video; 0 disables it.
    ratings: 0.0  # Weight of the reward for selecting frames that the source's annotators rated highly; 0 disables it.
    near_frames: 20  # Distance in frames beyond which the diversity reward treats a pair as dissimilar; null compares all pairs.
    episodes: 5  # Number of summaries sampled per training step for the diversity and representativeness rewards.
    epochs: 10  # Maximum number of training epochs; the epoch with the best validation score is kept.
    patience: null  # Number of epochs without a better validation score before training stops; null disables early stopping.
    chosen_by: spearman  # Validation metric that selects the epoch to keep: `f_score` or `spearman`.
    learning_rate: 0.03  # Learning rate of the policy; if `annealed` is true, its peak value.
    annealed: true  # Whether the learning rate has a warm-up followed by cosine decay; false keeps it constant.
    weight_decay: 0.02  # Weight decay (L2 penalty) of the policy's parameters.
    members: 4  # Number of policies in the ensemble, each with a different validation fold; their scores are averaged.
  supervised:  # The tuned variant that trains on the annotators' ratings.
    cell: lstm  # Cell type of the policy's bidirectional recurrent layer: `lstm` or `gru`; null omits the layer.
    hidden: 32  # Number of units per direction in the recurrent layer; unused if `cell` is null.
    window: null  # Maximum length in frames of the windows that training runs in parallel; null runs whole videos, as in scoring.
    context: true  # Whether to center and smooth the features over time, and append each frame's novelty and position.
    diversity: 0.0  # Weight of the reward for dissimilarity between the selected frames; 0 disables it.
    representativeness: 0.0  # Weight of the reward for every frame having a similar selected frame; 0 disables it.
    keyframes: 0.0  # Weight of the supervised loss on annotated keyframes; 0 disables it, and 1 is the paper's supervised variant.
    novelty: 0.0  # Weight of the reward for selecting frames that differ from their nearest neighbors; 0 disables it.
    middle: 0.0  # Weight of the reward for selecting frames near the middle of the video; 0 disables it.
    ratings: 1.0  # Weight of the reward for selecting frames that the source's annotators rated highly; 0 disables it.
    near_frames: 20  # Distance in frames beyond which the diversity reward treats a pair as dissimilar; null compares all pairs.
    episodes: 5  # Number of summaries sampled per training step for the diversity and representativeness rewards.
    epochs: 10  # Maximum number of training epochs; the epoch with the best validation score is kept.
    patience: null  # Number of epochs without a better validation score before training stops; null disables early stopping.
    chosen_by: spearman  # Validation metric that selects the epoch to keep: `f_score` or `spearman`.
    learning_rate: 0.003  # Learning rate of the policy; if `annealed` is true, its peak value.
    annealed: true  # Whether the learning rate has a warm-up followed by cosine decay; false keeps it constant.
    weight_decay: 0.0003  # Weight decay (L2 penalty) of the policy's parameters.
    members: 4  # Number of policies in the ensemble, each with a different validation fold; their scores are averaged.

aging:  # Face aging, based on Duong et al., CVPR 2019.
  sources: null  # Names of the sources to train on; the others are only scored. null trains on all sources.
  preset: null  # `paper` (VGG-19, L-BFGS and the paper's policy) overrides each setting at its default; null is no preset.
  seed: 0  # Random seed for training the policy and the one-pass network.
  synthesis:  # Aging of one frame by feature inversion.
    network: inception_v4.tf_in1k  # Name of the convolutional timm network whose features are inverted.
    layers: ["features.4", "features.5", "features.7"]  # 3 or 4 module names of the network: the first 3 give the features, and the policy gets the last one's mean.
    pretrained: true  # Whether to load the network's pretrained weights; false uses random weights, which suit only a smoke test.
    input_px: 160  # Side length in pixels, a multiple of 16, of the face window from forehead to chin.
    gallery_photos: 8000  # Maximum number of training photos in the gallery, sampled evenly across ages and genders.
    neighbours: 100  # Number K of neighbors per age group, selected from 4K candidates; capped at 1/16 of the gallery.
    strength: 2.0  # Length of the feature step for 25 years, in units of a face's typical distance from the mean face.
    solver: adam  # Optimizer of the inversion: `adam` or `lbfgs`.
    steps: 60  # Number of optimizer iterations to invert one frame.
    smoothness: 500.0  # Weight of the total variation penalty in the inversion's loss; 0 disables it.
    smooths: change  # Input of the total variation penalty: `change` (output minus input) or `picture` (the output image).
  policy:  # The reinforcement learning policy that selects each frame's gallery neighbors.
    hidden: [64, 32]  # Number of units in each hidden layer of the policy network.
    fit_weight: 6.0  # Reward penalty for neighbors unlike the frame; at 0, as in the paper, the best policy never replaces one.
    discount: 0.5  # Discount factor per step for future rewards, 0 to 1; 1 disables discounting.
    learning_rate: 0.003  # Peak learning rate of the policy network.
    epochs: 4  # Number of training epochs of 256 episodes; the epoch with the best reward on a validation person is kept.
  fast:  # The one-pass network: a small U-Net that approximates the inversion.
    strength: 1.36  # Length of the trained feature step for 25 years, in units of a face's typical distance from the mean face.
    smoothness: 12.0  # Weight of the total variation penalty on the predicted change; 0 disables it.
    carried: 0.7  # Fraction of a frame's change that is warped from the previous frame by optical flow; 0 disables smoothing.
    learning_rate: 0.003  # Peak learning rate of the one-pass network.
    epoch_photos: 1600  # Number of gallery photos sampled per training epoch.
    epochs: 6  # Number of training epochs; the epoch with the lowest loss on validation photos is kept.
  trial:  # The evaluation protocol; changing it does not retrain the model.
    years: 25.0  # Years added to each subject's labeled age to get the target age.
    under: 50.0  # Age limit in years; only younger subjects are scored.
    photos: 200  # Maximum number of photos to score, from as many different people as possible; 0 skips photos.
    clips: 10  # Maximum number of clips to score, from as many different people as possible; 0 skips clips.
    inverted_frames: 8  # Number of frames at the end of each clip that the inversion-based variants process.
  rivals:  # Other timm networks that the study compares with `synthesis.network`, each with its 3 or 4 module names.
    resnet18.a1_in1k: ["layer1", "layer2", "layer3"]
    vgg16.tv_in1k: ["features.11", "features.18", "features.25"]

studies:  # Settings of the optional studies: ablations and the papers' protocols.
  random_splits: 5  # Number of random 80/20 splits (the `dldl` paper's protocol) to evaluate on each small source.
  paper_epochs: 2  # Number of training epochs for the runs with a paper's original network or optimizer; 0 skips them.
  target_shares: [0.01, 0.05, 0.2]  # Values of `dcp.target_share` at which the `dcp` study measures the error.
