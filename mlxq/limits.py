"""Limits on untrusted input, each well above what real models need."""

TEXT_FILE_BYTES = 256 * 2**20
JSON_DEPTH = 64
EXPANSION_RATIO = 200  # of a gzip or Parquet file of text; prose has about 3
EXPANDED_BYTES = 32 * 2**20  # to which one may expand, however small it is

HEADER_BYTES = 100_000_000  # of a safetensors file, whose own limit it is, or a GGUF file
TENSOR_COUNT = 1_000_000
TENSOR_RANK = 8
AXIS_LENGTH = 2**31 - 1  # MLX counts an axis in 32 bits

GGUF_KEYS = 2**16
GGUF_VALUES = 2**22  # in all its lists; a token takes up to five

PICKLE_BYTES = 64 * 2**20
PICKLE_STEPS = 4_000_000  # opcodes read, and values in the result; a tensor takes about 35
PICKLE_DEPTH = 64

LAYER_COUNT = 1024
EXPERT_COUNT = 4096  # in one layer
CONFIG_NUMBER = 2**31 - 1

PICTURE_PIXELS = 2**27  # a camera of 100 megapixels fits
CALIBRATION_PICTURES = 1024

REQUEST_BYTES = 32 * 2**20  # of a request to the server
REQUEST_TEXT_BYTES = 4 * 2**20  # the same without its pictures: about a million tokens
REQUEST_VALUES = 2**20  # in its JSON
REQUEST_TOKENS = 2**20
REQUEST_CHOICES = 128  # its prompts times n
REQUEST_PICTURES = 32
REQUEST_STOPS = 16
REQUEST_STOP_CHARACTERS = 256
REQUEST_BIASES = 1024
REQUEST_LOGPROBS = 20
REQUEST_IDLE_SECONDS = 60
REQUESTS_AT_ONCE = 32
STORED_RESPONSE_BYTES = 64 * 2**20

SCHEMA_BYTES = 256 * 2**10  # of what an answer is held to
SCHEMA_PARTS = 1000  # in the schema of an answer, or of one tool

WINDOWS, WINDOW_TOKENS = 2**16, 2**20  # that `eval` takes
QUESTIONS = 2**17  # in the file of `eval --answers`
