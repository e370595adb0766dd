"""HfArgumentParser and TrlParser, which make an option of each field of some dataclasses."""

import ast
import os
import re
from dataclasses import dataclass, field, replace
from typing import Dict, List, Optional, Set

from envdoctor.job.analysis import configs, installed
from envdoctor.job.analysis.interfaces import Reader
from envdoctor.job.analysis.modelled import is_none, text_of
from envdoctor.job.analysis.parsers.annotations import annotation
from envdoctor.job.analysis.parsers.argparse_calls import (
    NAMESPACE,
    PARSER,
    ArgumentParser,
    extras_of,
)
from envdoctor.job.analysis.parsers.options import TEXT, YES_OR_NO, Action, Option
from envdoctor.job.analysis.parsers.parsing import words_of
from envdoctor.job.analysis.recovery import last_name
from envdoctor.job.analysis.refusals import nearest, refuse
from envdoctor.job.analysis.trainer_settings import framework_of_settings
from envdoctor.job.analysis.values import (
    NONE,
    UNKNOWN,
    Call,
    Class,
    Collection,
    Const,
    External,
    Object,
    Store,
    Value,
    abstract,
    either,
    sequence,
    truth,
)
from envdoctor.model.job import Refusal, RefusalKind

PARSERS = re.compile(r"(transformers|trl)(\.\w+)*\.(HfArgumentParser|TrlParser)")
FIELD_KEYWORDS = {"default", "default_factory", "metadata", "init", "repr", "compare", "kw_only"}
ASSIGNED = re.compile(r"self\.(\w+) *[-+*/|]?=[^=]")
FILE_METHODS = {"parse_json_file": "json.load", "parse_yaml_file": "yaml.load"}


@dataclass
class Fields:
    """The fields of a dataclass, with those that it inherits."""

    cls: Value
    options: Dict[str, Option] = field(default_factory=dict)
    complete: bool = True
    changed: Set[str] = field(default_factory=set)  # installed code may assign these again


def _literal(node: Optional[ast.AST]) -> Value:
    try:
        return abstract(ast.literal_eval(node)) if node else UNKNOWN
    except (ValueError, TypeError, RecursionError):
        return UNKNOWN


def _typed(name: str, hint: ast.expr) -> Option:
    """Return a field's option. Where versions differ, it accepts what any of them does."""
    kind = annotation(hint)
    spellings = tuple(dict.fromkeys((f"--{name}", f"--{name.replace('_', '-')}")))
    option = Option(name, spellings, type=UNKNOWN, nargs="*")
    if kind.name == "bool" and not kind.many:
        return replace(option, type=YES_OR_NO, nargs="?", const=Const(True), default=Const(False))
    if kind.name in ("int", "float", "str"):
        return replace(option, type=External(kind.name), nargs="+" if kind.many else None)
    if kind.choices and all(isinstance(choice, str) for choice in kind.choices):
        return replace(option, type=TEXT, nargs=None, choices=kind.choices)
    return replace(option, action=Action.COLLECT)


def _apply_metadata(option: Option, metadata: Optional[ast.expr]) -> bool:
    """Apply what a field passes on to add_argument. Return whether all of it is understood."""
    if not isinstance(metadata, ast.Dict):
        return metadata is None
    for key, node in zip(metadata.keys, metadata.values):
        name = getattr(key, "value", None)
        value = UNKNOWN if name == "help" else _literal(node)
        items = value.values if isinstance(value, Collection) else [value]
        texts = tuple(filter(None, map(text_of, items)))
        if name == "aliases" and texts and all(text.startswith("-") for text in texts):
            option.flags += texts
        elif name == "choices":
            option.choices = texts if len(texts) == len(items) else None
        elif name == "nargs" and texts:
            option.nargs = "?" if texts == ("?",) else "*"
        elif name == "const":
            option.const = value
        elif name != "help":
            return False
    return True


def _add_field(fields: Fields, node: ast.AnnAssign, value: Optional[Value]) -> None:
    """Add a field. `value` is its default, if the reader has followed the class."""
    name, default = getattr(node.target, "id", ""), node.value
    keywords = {}
    if isinstance(default, ast.Call):
        keywords = {keyword.arg: keyword.value for keyword in default.keywords}
        fields.complete &= last_name(default) == "field" and set(keywords) <= FIELD_KEYWORDS
        default = keywords.get("default") or keywords.get("default_factory")
    if annotation(node.annotation).name == "ClassVar" or "init" in keywords:
        fields.complete &= "init" not in keywords or truth(_literal(keywords["init"])) is False
        return
    option = _typed(name, node.annotation)
    fields.complete &= _apply_metadata(option, keywords.get("metadata"))
    if default:
        option.default = value or _literal(default)
    elif name in fields.options:  # the base class's default is inherited
        option.default = UNKNOWN
    elif option.type is not YES_OR_NO:
        option.required = True
    fields.options[name] = option


def _add_class(fields: Fields, node: ast.ClassDef, values: Store) -> None:
    decorators = [last_name(decorator) for decorator in node.decorator_list]
    fields.complete &= set(decorators) <= {"dataclass", "add_start_docstrings"}
    if "dataclass" not in decorators:
        return
    for statement in node.body:
        if isinstance(statement, ast.AnnAssign):
            _add_field(fields, statement, values.get(getattr(statement.target, "id", "")))
        elif isinstance(statement, (ast.If, ast.Try)):
            fields.complete &= not any(isinstance(n, ast.AnnAssign) for n in ast.walk(statement))


def _add_installed(reader: Reader, fields: Fields, name: str) -> None:
    """Add the fields of a library's class from its source, or else the few that are declared."""
    classes = installed.lineage(reader.state.scenario, name)
    framework = framework_of_settings(External(name))
    declared = framework.defaults if framework else {}
    for cls in classes or ():
        _add_class(fields, cls.node, {})
        for method in cls.node.body:
            if isinstance(method, ast.FunctionDef) and not method.name.startswith("set_"):
                source = "".join(cls.lines[method.lineno : method.end_lineno])
                fields.changed.update(set(ASSIGNED.findall(source)) - set(declared))
    if classes is None:
        fields.complete = False
        for key, default in declared.items():
            kind = "bool" if key in ("bf16", "tf32") else type(default).__name__
            fields.options[key] = replace(_typed(key, ast.Name(kind)), default=Const(default))


def _fields(reader: Reader, cls: Value) -> Fields:
    fields = Fields(cls)
    for base in reversed(cls.lineage()) if isinstance(cls, Class) else [cls]:
        if isinstance(base, Class):
            _add_class(fields, base.node, base.names)
        elif isinstance(base, External):
            _add_installed(reader, fields, base.name)
        else:
            fields.complete = False
    return fields


def _instance(reader: Reader, fields: Fields, given: Store, known: bool) -> Value:
    """Create a dataclass from the given values. Unless `known`, others may have been given."""
    attrs: Store = {}
    for name, option in fields.options.items():
        default = UNKNOWN if option.required else option.default or UNKNOWN
        value = given.get(name, default if known else UNKNOWN)
        attrs[name] = either([value, UNKNOWN]) if name in fields.changed else value
    if isinstance(fields.cls, Class):
        made = Object(attrs=attrs, cls=fields.cls, made_at=reader.state.here)
    elif isinstance(fields.cls, External):
        made = Object(fields.cls.name, attrs)
    else:
        return UNKNOWN
    reader.call(reader.objects.attribute(made, "__post_init__"), Call())
    return made


class DataclassParser(ArgumentParser):
    def __init__(self, reader: Reader, call: Call) -> None:
        keywords = {key: value for key, value in call.kwargs.items() if key != "dataclass_types"}
        super().__init__(reader, Call([], keywords, call.open))
        given = call.get(0, "dataclass_types")
        listed = given if isinstance(given, Collection) else sequence([given])
        self._classes = [_fields(reader, cls) for cls in listed.values if not is_none(cls)]
        self._counted = not listed.open and isinstance(given, (Collection, Class, External))
        self.parser.complete &= self._counted and all(each.complete for each in self._classes)
        for fields in self._classes:
            for name, option in fields.options.items():
                self.parser.options.append(option)
                if option.type is YES_OR_NO and truth(option.default or NONE) is not False:
                    flags = (f"--no_{name}", f"--no-{name.replace('_', '-')}")
                    opposite = Option(name, flags, Action.CONSTANT, 0, None, Const(False))
                    self.parser.options.append(opposite)

    def _instances(self, reader: Reader, given: Store, known: bool) -> List[Value]:
        return [_instance(reader, fields, given, known) for fields in self._classes]

    def _refuse_keys(self, reader: Reader, table: Value) -> None:
        """Refuse the keys of a config that are not fields."""
        if self.parser.complete and isinstance(table, Collection) and table.mapping:
            names = [option.dest for option in self.parser.options]
            unknown = [str(key) for key in table.items if key not in names][:5]
            kind = RefusalKind.UNKNOWN
            refuse(reader, [Refusal(kind, key, nearest=nearest(key, names)) for key in unknown])

    def _from_table(self, reader: Reader, table: Value, call: Call) -> Value:
        if truth(call.get(1, "allow_extra_keys")) is False:
            self._refuse_keys(reader, table)
        if isinstance(table, Collection) and table.mapping:
            made = self._instances(reader, table.items, not table.open)
        else:
            made = self._instances(reader, {}, known=False)
        return sequence(made) if self._counted else UNKNOWN

    def _take_config(self, reader: Reader, call: Call, strict: bool) -> Value:
        """Apply TrlParser's --config, and return the other words."""
        words = words_of(reader, call.get(0, "args"))
        if words is None or "--config" not in words[:-1]:
            return call.get(0, "args")
        place = words.index("--config")
        table = configs.load(reader, words[place + 1], configs.PARSERS["yaml.load"], paths=False)
        if isinstance(table, Collection) and table.mapping:
            table.items.pop("env", None)
            if strict and truth(call.get(2, "fail_with_unknown_args", Const(True))):
                self._refuse_keys(reader, table)
            self.set_defaults(reader, Call([], table.items))
            for option in self.parser.options:
                option.required &= option.dest not in table.items
        else:
            self.parser.complete = self.parser.defaults_known = False
        return abstract(words[:place] + words[place + 2 :])

    def _from_words(self, reader: Reader, receiver: Object, name: str, call: Call) -> Value:
        returns_rest = truth(call.get(1, "return_remaining_strings"))
        strict, words = returns_rest is False, call.get(0, "args")
        scenario = reader.state.scenario
        beside = os.path.splitext(scenario.launch.script or "")[0] + ".args"
        from_file = {"args_filename", "args_file_flag"} & set(call.kwargs) or len(call.args) > 3
        if from_file or os.path.exists(os.path.join(scenario.target.cwd, beside)):
            self.parser.complete = self.parser.defaults_known = False
        if name == "parse_args_and_config":
            words = self._take_config(reader, call, strict)
        parsed = self.parse(reader, receiver, words, strict)
        made = self._instances(reader, {} if parsed.failed else parsed.values, not parsed.failed)
        own = {name for fields in self._classes for name in fields.options}
        added = {option.dest for option in self.parser.options} - own - {"help"}
        if added:
            made.append(Object(NAMESPACE, {key: parsed.values.get(key, UNKNOWN) for key in added}))
        if returns_rest:
            made.append(UNKNOWN if name == "parse_args_and_config" else extras_of(parsed))
        return sequence(made) if self._counted and returns_rest is not None else UNKNOWN

    def method(self, reader: Reader, receiver: Object, name: str, call: Call) -> Optional[Value]:
        if name in ("parse_args_into_dataclasses", "parse_args_and_config"):
            return self._from_words(reader, receiver, name, call)
        if name == "parse_dict":
            return self._from_table(reader, call.get(0, "args"), call)
        if name not in FILE_METHODS:
            return super().method(reader, receiver, name, call)
        file, format = call.get(0, name[len("parse_") :]), configs.PARSERS[FILE_METHODS[name]]
        known = isinstance(file, Const)
        path = str(getattr(file, "value", ""))
        table = configs.load(reader, path, format, paths=False) if known else UNKNOWN
        return self._from_table(reader, table, call)


def function(reader: Reader, name: str, call: Call) -> Optional[Value]:
    """Return a new parser, or None for any other call."""
    return Object(PARSER, native=DataclassParser(reader, call)) if PARSERS.fullmatch(name) else None
