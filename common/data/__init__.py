"""From files to samples: `read_dataset` parses, and a `Schema` encodes alike for every party."""

from fedsieve.common.data.arrays import write_npz
from fedsieve.common.data.dataset import Dataset
from fedsieve.common.data.readers import read_dataset, read_labelled
from fedsieve.common.data.samples import Samples
from fedsieve.common.data.schema import Schema

__all__ = ["Dataset", "Samples", "Schema", "read_dataset", "read_labelled", "write_npz"]
