import pytest

from airflow_provider_rayllm.errors import ConfigError, MissingInputError
from airflow_provider_rayllm.io.sources.locations import input_folders
from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.spec.inputs import DateRange, InputOptions
from tests.support.inputs import source, write

DAYS = [f"dt=2026-12-0{day}/lang={lang}/a.csv" for day in (1, 2, 3) for lang in ("de", "en")]


class WatchedStorage(Storage):
    def __init__(self, access=None):
        super().__init__(access)
        self.listed = []

    def list_folder(self, folder):
        listing = super().list_folder(folder)
        self.listed += [file.path for file in listing.files]
        return listing

    def list_tree(self, folder):
        files = super().list_tree(folder)
        self.listed += [file.path for file in files]
        return files


class Tree:
    def __init__(self, root, storage):
        self.root, self.storage = root, storage

    def add(self, *names, content=b"x"):
        for name in names:
            self.storage.write(f"{self.root}/{name}", content)

    def partitions(self, *paths, options=None, partitions=None, exclude=()):
        paths = [f"{self.root}/{path}" for path in paths or [""]]
        return source(self.storage).partitions(paths, options or InputOptions(), partitions, exclude)

    def find(self, *paths, **choices):
        return {one.name: [file.name for file in one.files] for one in self.partitions(*paths, **choices)}


@pytest.fixture(params=["local", pytest.param("s3", marks=pytest.mark.slow)])
def tree(request, tmp_path):
    if request.param == "local":
        return Tree(str(tmp_path), WatchedStorage())
    s3 = request.getfixturevalue("moto_s3")
    return Tree(f"{s3.url}/in", WatchedStorage(s3.access))


def test_markers_notes_hidden_and_empty_files_are_skipped(tree):
    tree.add("part-10.csv", "part-2.csv.gz", "000000_0", "sub/b.JSONL")
    tree.add(
        "_SUCCESS",
        ".a.csv.crc",
        "_temporary/0/a.csv",
        "README",
        "notes.txt",
        "cat.png",
        "~$a.csv",
        "a.csv.tmp",
    )
    tree.add("empty.csv", content=b"")
    assert tree.find() == {"": ["000000_0", "part-2.csv.gz", "part-10.csv", "sub/b.JSONL"]}


def test_files_with_other_names_are_read_when_asked_for(tree):
    tree.add("a/_picked.csv", "b/export.txt", "c/export.dat")
    assert tree.find("a/_picked.csv") == {"": ["_picked.csv"]}
    assert tree.find("b") == {"": ["export.txt"]}
    assert tree.find("c/*.dat") == tree.find("c", options=InputOptions(format="csv")) == {"": ["export.dat"]}
    with pytest.raises(MissingInputError, match=r"export\.dat.*set format"):
        tree.find("c")


def test_a_file_has_the_same_name_and_values_from_the_root_and_from_its_partition(tree):
    tree.add("dt=1/sub/a.csv", "dt=2/a.csv")
    from_root, from_partition = tree.partitions()[0], tree.partitions("dt=1/")[0]
    assert (from_root.name, from_partition.name) == ("dt=1", "")
    assert from_root.files == from_partition.files
    assert from_root.values == from_partition.values == {"dt": "1"}


def test_globs_and_lists(tree):
    tree.add("x/dt=1/a.csv", "x/dt=1/b.json", "x/dt=2/deep/a.csv", "y/dt=1/a.csv", "odd[1]/a.csv")
    assert tree.find("x/*/*.csv") == {"dt=1": ["a.csv"]}
    assert tree.find("x/**/*.csv") == {"dt=1": ["a.csv"], "dt=2": ["deep/a.csv"]}
    assert tree.find("x/dt=[2-9]") == {"dt=2": ["deep/a.csv"]}
    assert tree.find("odd[1]") == tree.find("odd[1]/*.csv") == {"": ["a.csv"]}
    assert tree.find("x/dt=1", "y", "x/dt=1/a.csv") == {"dt=1": ["x/a.csv", "x/b.json", "y/a.csv"]}
    paths = [f"{tree.root}/x/*/*.csv", f"{tree.root}/y/dt=1/a.csv"]
    assert input_folders(paths, tree.storage) == [f"{tree.root}/x", f"{tree.root}/y/dt=1"]


@pytest.mark.parametrize(
    ("partitions", "chosen"),
    [
        (["dt=2026-12-02"], [2, 3]),
        (["2026-12-01", "dt=2026-12-03/lang=en/"], [0, 1, 5]),
        (["lang=de"], [0, 2, 4]),
        (DateRange(start="2026-12-02"), [2, 3, 4, 5]),
        (DateRange(start="2026-11-01", end="2026-12-01", key="dt"), [0, 1]),
    ],
    ids=str,
)
def test_only_the_chosen_partitions_are_listed(tree, partitions, chosen):
    tree.add(*DAYS)
    assert [f"{name}/a.csv" for name in tree.find(partitions=partitions)] == [DAYS[index] for index in chosen]
    assert sorted(tree.storage.listed) == [f"{tree.root}/{DAYS[index]}" for index in chosen]


def test_a_date_range_spans_year_month_and_day_folders_in_order(tree):
    days = ["2025/month=12/day=31", "2026/month=1/day=2", "2026/month=1/day=10", "2026/month=2/day=1"]
    tree.add(*(f"year={day}/a.csv" for day in days))
    found = tree.find(partitions=DateRange(start="2025-12-31", end="2026-01-31"))
    assert list(found) == [f"year={day}" for day in days[:3]]


def test_what_is_missing_is_named_with_what_exists(tree):
    tree.add(*DAYS)
    with pytest.raises(MissingInputError, match=r"the partition dt=2026-12-09.*dt=2026-12-03"):
        tree.find(partitions=["dt=2026-12-01", "dt=2026-12-09"])
    with pytest.raises(MissingInputError, match=r"a date from 2027-01-01.*dt=2026-12-03"):
        tree.find(partitions=DateRange(start="2027-01-01"))
    with pytest.raises(MissingInputError, match=r"no input at .*/dt=2026-12-4.*dt=2026-12-03/"):
        tree.find("dt=2026-12-01", "dt=2026-12-4")
    with pytest.raises(ConfigError, match="lang=de is not a date"):
        tree.find(partitions=DateRange(key="lang"))
    with pytest.raises(ConfigError, match="not a partition's name"):
        tree.find(partitions=["../dt=2026-12-01"])


def test_odd_partition_values_are_decoded_but_never_become_paths(tree):
    tree.add("k=..%2F..%2Fup/a.csv", "k=../a.csv", "k=50% off/a.csv", "k=__HIVE_DEFAULT_PARTITION__/a.csv")
    found = {one.name: one.values["k"] for one in tree.partitions()}
    assert found == {
        "k=..%2F..%2Fup": "../../up",
        "k=..": "..",
        "k=50% off": "50% off",
        "k=__HIVE_DEFAULT_PARTITION__": None,
    }


def test_output_inside_the_input_is_not_input(tree):
    tree.add("a.csv", "answers/a.parquet", "answers2/a.csv")
    assert tree.find(exclude=[f"{tree.root}/answers/"]) == {"": ["a.csv", "answers2/a.csv"]}


def test_a_loop_of_links_is_walked_once(tmp_path):
    write(tmp_path / "sub/a.csv", "x")
    (tmp_path / "sub/loop").symlink_to(tmp_path)
    assert Tree(str(tmp_path), Storage()).find() == {"": ["sub/a.csv"]}
