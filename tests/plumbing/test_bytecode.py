"""These fail if a new Python names its instructions differently."""

from keras_fed.plumbing import bytecode

settings = LIMIT = None


def sample(first, second):
    first.written = "text"

    def inner():
        return settings.inner.rate, "inner text"

    return first, second.direct.indirect, second.method(), LIMIT, inner


CODE = sample.__code__


def test_names_and_strings_include_those_of_inner_functions():
    assert bytecode.names(CODE) == {"written", "settings", "inner", "rate", "direct", "indirect", "method", "LIMIT"}
    assert bytecode.strings(CODE) >= {"text", "inner text"}


def test_reads_are_told_from_writes():
    assert bytecode.operands(CODE, "STORE_ATTR") == {"written"}
    assert bytecode.operands(CODE, "LOAD_ATTR", "LOAD_METHOD") == {"inner", "rate", "direct", "indirect", "method"}
    assert bytecode.operands(CODE, "LOAD_GLOBAL") == {"settings", "LIMIT"}


def test_a_global_variable_comes_with_the_attributes_that_follow_it():
    assert bytecode.global_paths(CODE) == (("LIMIT",), ("settings", "inner", "rate"))


def test_only_the_attributes_of_the_named_variable_count():
    assert bytecode.attributes_read(CODE, "second") == {"direct", "method"}
    assert not bytecode.attributes_read(CODE, "first")


def test_a_function_with_more_than_256_names_is_read_whole():
    code = compile(f"lambda: ({', '.join(f'g{i}.a{i}' for i in range(300))})", "<test>", "eval")
    assert bytecode.global_paths(code) == tuple((f"g{i}", f"a{i}") for i in range(300))
