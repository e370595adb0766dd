"""Says when an exception is evidence of a fault in the job's own code, arguments or data.

The same rule serves a rehearsal and a pasted log. An error for which there is no such evidence may
still be the job's fault, but envdoctor cannot tell.
"""

import re
from typing import Optional

from envdoctor.knowledge.complaints import MAX_MESSAGE, complaint_in
from envdoctor.model.job_errors import OwnFault
from envdoctor.model.package_faults import FaultKind

# These mean the same in whichever library they are raised. Each is matched with "Type: message".
ANYWHERE = {
    OwnFault.ARGUMENTS: (
        r"error: (unrecognized arguments|the following arguments are required|argument \S)"
        r"|error: (ambiguous option|one of the arguments)|Error: (No such|Missing) (option|argum)"
        r"|Error: (Invalid value for ['\"]?-|--[\w-]{1,60}: )"
        r"|^(ArgumentError|ArgumentTypeError|MissingMandatoryValue|InterpolationKeyError"
        r"|Config(Attribute|Key)Error|(MissingConfig|OverrideParse)Exception|NoSuchOption"
        r"|MissingParameter|BadParameter|No(Section|Option)Error):"
        r"|^ConfigCompositionException: Could not (override|append)"
        r"|arguments are not used by the HfArgumentParser|is not a valid YOLO argument"
    ),
    OwnFault.INDEX: (
        r"Target -?\d+ is out of bounds|index out of range in self|device-side assert triggered"
        r"|index -?\d+ is out of (bounds|range)|Class values must be|too many indices for"
        r"|all elements of (input|target) should be between 0 and 1|Dimension out of range"
    ),
    OwnFault.TENSORS: (
        r"\b([Ss]hape|[Dd]imension)s?\b.{0,60}(mismatch|(not|n't) match|not aligned|incompatible)"
        r"|([Ii]ncompatible|[Ii]nconsistent|[Mm]ismatched|[Ww]rong|different) (shape|dimension)"
        r"|must (all )?(be of|have) the same (length|shape|size)|Length of values \(\d+\) does not"
        r"|shapes cannot be multiplied|size mismatch|must match the (existing )?size"
        r"|is invalid for input of size|Sizes of tensors must match"
        r"|expects each tensor to be equal size"
        r"|to have \d+ channels, but got|Expected input batch_size|[Tt]arget size \(|cannot reshape"
        r"|Expected \dD .{0,60}input|could not (be )?broadcast|Kernel size can't be greater"
        r"|Output size is too small|Expected more than 1 value per channel|normalized_shape="
        r"|running_mean should contain|must be equal to input_size|multi-target not supported"
        r"|inconsistent numbers of samples|each element in list of batch should be of equal size"
        r"|Error\(s\) in loading state_dict.{0,200}size mismatch|must have the same dtype"
        r"|[Ee]xpected scalar type \w+ but found|Found dtype \w+ but expected"
        r"|Expected all tensors to be on the same device|Input type \(.{1,40}\) and (weight|bias)"
        r"|can't convert (cuda|CUDA).{0,20} tensor to numpy|only dense CPU tensors can be pinned"
    ),
    OwnFault.DATA: (
        r"^(JSONDecodeError|UnidentifiedImageError|EmptyDataError|ParserError|ScannerError):"
        r"|num_samples should be a positive integer|image file is truncated|Found no valid file"
        r"|could not convert string to float|Input \w{0,2} ?contains (NaN|infinity)"
        r"|Couldn't find any class folder|Sum of input lengths does not equal"
        r"|datasets should not be an empty iterable"
    ),
    OwnFault.CODE: (
        r"does not require grad and does not have a grad_fn|backward through the graph a second"
        r"|grad can be implicitly created only for scalar|modified by an inplace operation"
        r"|leaf Variable that requires grad|Can't call numpy\(\) on Tensor that requires grad"
        r"|cannot assign \w+ before Module.__init__|is missing the required \"forward\""
        r"|default_collate: batch must contain|forward\(\) (missing \d|takes \w)"
    ),
}
FILE_ERRORS = ("FileNotFoundError", "NotADirectoryError", "IsADirectoryError", "FileExistsError")
# What is missing is a program, a shared library or a part of a package, and not the job's input.
NOT_AN_INPUT = (
    r"(?i)-packages[/\\]|Could not find module|\.(so|dll|dylib)\b|nvcc|ninja|WinError 2\]$"
)
# Compiled code has no frames, so its complaints about these seem to come from the job's own line.
THE_MACHINE = (
    r"(?i)cuda|cudnn|cublas|nccl|gloo|nvidia|\b(gpus?|mps|hip|rocm|xpu|dll|driver|triton)\b"
    r"|\.(so|dylib)\b|out.of.memory|MemoryError|allocate memory|not enough memory|No space left"
    r"|Too many open files|shared memory|INTERNAL ASSERT|Connection\w*Error|URLError|HTTPError"
    r"|TimeoutError|SSL\w*Error|gaierror|CalledProcessError|BrokenPipe|BrokenProcessPool"
    r"|exited unexpectedly|killed by signal|ProcessExited"
)
A_VERSION = (
    r"(?i)deprecated|removed|no longer|renamed|version|upgrade|not (yet |currently )?supported"
    r"|not implemented for '(B?Float16|Half)|invalid combination of arguments|weights_only"
    r"|^(ImportError|ModuleNotFoundError|SystemError)|Could not run '|operator \S+ does not exist"
)
PYTHONS_OWN_TYPES = re.compile(
    r"NoneType|bool|int|float|str|bytes|list|tuple|dict|set|function|method|generator|range"
    r"|(Simple)?Namespace|(Posix|Windows)Path|OrderedDict|__main__"
)
# These parts of torch raise ValueError and IndexError only to refuse their caller's arguments.
CHECKS_ITS_ARGUMENTS = ("torch.nn.", "torch.optim.", "torch.utils.data.")


def own_fault(
    type: str, message: str, in_own_code: bool, module: str = "", own_name: bool = False
) -> Optional[OwnFault]:
    """Return the kind of the job's own fault that this exception shows, or None if it shows none.

    in_own_code says whether the innermost frame is the project's, and module is that frame's dotted
    module. own_name says that the object which lacks an attribute, or the function which refuses
    an argument, is known to be no library's.
    """
    type = type.rpartition(".")[2]
    text = f"{type}: {' '.join(message[:MAX_MESSAGE].split())}"
    if type in FILE_ERRORS:
        is_input = module != "subprocess" and not re.search(NOT_AN_INPUT, text)
        return OwnFault.FILE if is_input else None
    for fault, pattern in ANYWHERE.items():
        if re.search(pattern, text):
            return fault
    complaint = complaint_in(message)
    if complaint and complaint.kind in (FaultKind.NAME, FaultKind.KEYWORD):
        plain = in_own_code and PYTHONS_OWN_TYPES.fullmatch(complaint.owner)
        return OwnFault.CODE if plain or own_name else None
    if in_own_code and re.fullmatch("(Name|UnboundLocal|Syntax|Indentation|Tab|Key)Error", type):
        return OwnFault.CODE
    if complaint or re.search(THE_MACHINE, text) or re.search(A_VERSION, text):
        return None
    refused = type in ("ValueError", "IndexError") and module.startswith(CHECKS_ITS_ARGUMENTS)
    if in_own_code or refused:
        return OwnFault.CODE
    return OwnFault.DATA if type == "KeyError" and module.startswith("pandas.core.index") else None
