# Every setting of a run except the model's, with its general default. These have the lowest
# priority: docs/configuration.md lists what overrides them. No defaults list includes this file.

seed: 0
run_dir: null  # a new folder under runs/; under SLURM, named after the job
cache_dir: null  # nemo-vlm under XDG_CACHE_HOME, or under ~/.cache
first_stage: {}  # overrides for a stage that runs first; this run starts from its weights
metrics: {}  # custom metrics by name, each a _target_ and its arguments

objective:  # objective= chooses one from objective/
  type: sft

data:
  train: []  # a file, folder or glob, or a list of them or of {path, weight}; empty is the digits
  val: []
  max_samples: null  # use only the first N records
  val_fraction: 0.0  # hold out this share of data.train
  media_root: null  # where relative media paths start; null is beside the file that names them
  format: null  # a built-in record format, or the import path of your own; null detects it
  prompt: null  # the question for records that have none
  system: null  # the system turn for records that have none
  chat_template: null  # a template, or its file, in place of the checkpoint's
  chat_template_kwargs: {}  # the template's variables, such as {enable_thinking: false}
  split_turns: auto  # one sample for each answer; auto does so where the template would drop text
  columns: {image: null, video: null, question: null, answer: null, answers: null}  # null: usual names
  ignore: []  # record keys that may stay unread without an error
  box_format: null  # json or markup; null is the family's format
  box_units: null  # of boxes typed into text: pixels, norm1 or model
  answer_index: null  # a numeric answer is an option's index from 0 or 1, or the option's text
  rules_version: null  # null is 2, or a resumed run's; 1 reads and splits data as release 0.1.0 did
  encoding: null  # of text files where it cannot be detected, such as cp1252
  limits: {image_megapixels: 250, record_mb: 256, nesting: 64, pages: 100}
  max_bad_fraction: 0.01  # more bad samples than this stop the run
  global_batch_size: 16  # samples in one optimizer step, over all ranks; gradient accumulation is automatic
  seq_length: 8192  # most tokens in one sample, and in one packed micro-batch
  pack_length: null  # the token budget of a micro-batch; null is seq_length, or less on a CPU
  min_pixels: null  # an image's size; null is the family's
  max_pixels: null
  augment: null  # of training images: document, photo, or the import path of your own function
  fps: 2.0
  max_frames: 768
  video_max_pixels: null  # one frame's size
  video_max_tokens: null  # a whole video's tokens; null follows from seq_length
  video_sampling: null  # processor (the default: as an export's does it), or fill (seq_length)
  shuffle: true
  packing: true  # sequence packing: several samples in one micro-batch, with no padding
  group_by_media: false  # keep the samples of one image in the same step
  share_prefixes: true  # compute the tokens that such samples start with once
  truncate: false  # cut an overlong sample's text, instead of leaving the sample out
  num_workers: null  # decoding processes for each rank; null follows the cores, and 0 is none
  prefetch_mb: 1024  # decoded pixels that wait for the model, over all ranks of a node

strategy:  # data parallelism takes the ranks left over
  tensor_model_parallel_size: 1
  pipeline_model_parallel_size: 1
  virtual_pipeline_model_parallel_size: null
  context_parallel_size: 1
  expert_model_parallel_size: 1  # ranks of one pipeline stage that split the experts
  fsdp: false  # shard the transformers backend's weights, gradients and optimizer state
  sequence_parallel: false
  use_distributed_optimizer: false
  overlap_grad_reduce: true
  overlap_param_gather: true  # overlap the distributed optimizer's all-gather with the forward pass
  tp_comm_overlap: false  # overlap tensor-parallel collectives with their matmuls
  pipeline_num_layers: {vision: null, decoder: null}  # such as [3,1]; null balances by cost
  timeout_minutes: 30

trainer:
  devices: 1  # processes on each node, on a CPU too
  num_nodes: 1
  max_steps: null  # wins over max_epochs
  max_epochs: 1
  val_check_interval: null  # steps, or a share of an epoch; null is every epoch
  val_generate_samples: 64  # validation samples that get a generated answer
  early_stopping_patience: null  # validations without a new best before the run stops
  max_steps_without_signal: null  # steps in a row with all-equal rewards; null is 50, or more for small batches
  deterministic: false
  precision: null  # 32, bf16-mixed or 16-mixed; null is bf16 on a GPU (16 before Ampere), 32 on a CPU
  max_nonfinite_steps: 20  # this many skipped updates in a row stop the run
  profile: false  # write a torch profiler trace of a few steps
  callbacks: {}  # Lightning callbacks by name, each a _target_ and its arguments

optim:  # AdamW
  lr: 1.0e-5
  betas: [0.9, 0.999]
  eps: 1.0e-8
  weight_decay: 0.01  # never on norms and biases
  clip_grad: 1.0  # 0 does not clip
  warmup_steps: null  # null is 3% of the run
  warmup_ratio: null  # the warm-up as a share of the run, in place of its steps
  schedule: cosine  # or linear, constant
  min_lr: 0.0
  lr_scale: {vision: 1.0, connector: 1.0, decoder: 1.0}
  initial_loss_scale: 65536  # fp16
  min_loss_scale: 1.0
  offload: false  # keep the fp32 master weights and Adam's moments in host memory
  moments: fp32  # or bf16

memory:
  fit: auto  # choose a pack length and gradient checkpointing that fit; auto is on with a GPU or a limit
  limit_gb: null  # of each rank; null is what its device has free

checkpoint:  # the last step is always saved; null turns the first two, or keep_best, off
  every_n_steps: null
  every_minutes: 30
  keep_last: 2
  keep_best: val/loss  # or any other validation metric; GRPO has val/reward
  keep_best_mode: auto  # min or max; auto is min for a loss
  background: true  # write in a forked process while training continues
  export: true  # write hf/ at the end, for the published families

feature_cache:  # a frozen vision encoder's outputs, on disk
  enabled: true  # used only where it cannot change results
  max_gb: 20

generation:
  max_new_tokens: null  # null leaves room for a long answer, and for reasoning
  temperature: 0.0  # 0 is greedy
  top_p: 1.0
  top_k: 0  # 0 keeps every token
  json_schema: null  # a JSON Schema that every answer follows, or its file
  stop: []  # strings that end an answer
  tools: []  # import paths of functions that the model may call, or zoom
  environment: null  # the import path of a class whose methods are tools
  max_tool_calling_iterations: null  # turns with calls; null sets no limit
  tool_timeout: 60.0  # seconds for one call
  tool_concurrency: 32  # answers whose calls run at once
