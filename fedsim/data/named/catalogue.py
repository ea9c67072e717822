"""The named sets: their publishers, checksums and default settings."""

from importlib.util import find_spec
from pathlib import Path

from fedsim.data.named import readers, trial
from fedsim.data.named.files import DataSet, File
from fedsim.errors import InputError, suggest

UCI = "https://archive.ics.uci.edu/static/public"
ZALANDO = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"
FLAMBY = (
    "https://raw.githubusercontent.com/owkin/FLamby/edacf54d5211520583b0133d55ac39b6fda8324b"
    "/flamby/datasets/fed_tcga_brca"
)

ADULT_COLUMNS = (
    "age", "workclass", "fnlwgt", "education", "education-num", "marital-status", "occupation",
    "relationship", "race", "sex", "capital-gain", "capital-loss", "hours-per-week",
    "native-country", "income",
)  # fmt: skip
# What was known when a patient entered the trial. Later columns give the outcome away.
STROKE_FEATURES = (
    "RDELAY", "RCONSC", "SEX", "AGE", "RSLEEP", "RATRIAL", "RCT", "RVISINF", "RHEP24", "RASP3",
    "RSBP", *(f"RDEF{number}" for number in range(1, 9)), "STYPE",
)  # fmt: skip
# Clinical ranges and the publisher's codes, not figures from the rows.
HEART_DECLARED = {
    "age": {"bounds": (25, 80)},
    "sex": {"categories": (0, 1)},
    "cp": {"categories": (1, 2, 3, 4)},
    "trestbps": {"bounds": (80, 200)},
    "chol": {"bounds": (100, 400), "missing": (0,)},
    "fbs": {"categories": (0, 1)},
    "restecg": {"categories": (0, 1, 2)},
    "thalach": {"bounds": (60, 210)},
    "exang": {"categories": (0, 1)},
    "oldpeak": {"bounds": (-2, 4)},
}


def _scikit_learn_folder() -> Path:
    """Found without importing scikit-learn, which takes a second."""
    package = find_spec("sklearn")
    assert package is not None and package.origin is not None
    return Path(package.origin).parent / "datasets" / "data"


def _from_uci(archive: str, name: str, sha256: str, *outer: str) -> File:
    return File(name, f"{UCI}/{archive}.zip", f"sha256:{sha256}", (*outer, name))


_SETS = (
    DataSet(
        name="breast-cancer",
        summary="569 tumours, 30 measurements",
        credit="UCI Breast Cancer Wisconsin (Diagnostic): Wolberg, Street, Mangasarian (1995)",
        read=readers.breast_cancer,
        defaults={"target": "diagnosis"},
        files=(File("breast_cancer.csv"),),
        installed=_scikit_learn_folder,
    ),
    DataSet(
        name="digits",
        summary="1,797 images of 8 by 8",
        credit="UCI Optical Recognition of Handwritten Digits: Alpaydin (1998)",
        read=readers.digits,
        defaults={"target": "digit"},
        files=(File("digits.csv.gz"),),
        installed=_scikit_learn_folder,
    ),
    DataSet(
        name="trial",
        summary="12,000 made-up patients of a drug trial, in eight hospitals",
        credit="Made up by fedsim",
        read=trial.trial,
        defaults={"target": "died", "site_column": "hospital"},
        files=(File("trial.py"),),
        installed=lambda: Path(trial.__file__).parent,
    ),
    DataSet(
        name="heart",
        summary="740 patients of four hospitals",
        credit="UCI Heart Disease: Janosi, Steinbrunn, Pfisterer, Detrano (1988), CC BY 4.0",
        read=readers.heart,
        defaults={"target": "disease", "columns": HEART_DECLARED},
        folder="heart-disease",
        files=tuple(
            _from_uci("45/heart+disease", f"processed.{hospital}.data", sha256)
            for hospital, sha256 in {
                "cleveland": "a74b7efa387bc9d108d7d0115d831fe9b414b29ae7124f331b622b4efa0427c8",
                "hungarian": "d1ad108f785768cd3d7e82dc522e6f5a61eea93cccfb3a46ee8076f73fc3d796",
                "switzerland": "834a405ccf5b66ab4056bb77794adc8df0b7125186454c0a1d002d33c6c3b314",
                "va": "e7c93d8d0d2acdadfa4c5e8de768e2191e7f618b952e29623f1f0d5949ff6b8f",
            }.items()
        ),
    ),
    DataSet(
        name="adult",
        summary="48,842 census records",
        credit="UCI Adult: Becker, Kohavi (1996)",
        read=readers.tables,
        defaults={"target": "income", "names": ADULT_COLUMNS},
        folder="adult",
        files=tuple(
            _from_uci("2/adult", name, sha256)
            for name, sha256 in {
                "adult.data": "5b00264637dbfec36bdeaab5676b0b309ff9eb788d63554ca0a249491c86603d",
                "adult.test": "a2a9044bc167a35b2361efbabec64e89d69ce82d9790d2980119aac5fd7e9c05",
            }.items()
        ),
    ),
    DataSet(
        name="bank-marketing",
        summary="45,211 sales calls",
        credit="UCI Bank Marketing: Moro, Cortez, Laureano (2011)",
        read=readers.tables,
        defaults={"target": "y", "ignore": ("duration",)},  # known only after the outcome
        folder="bank-marketing",
        files=(
            _from_uci(
                "222/bank+marketing",
                "bank-full.csv",
                "d1513ec63b385506f7cfce9f2c5caa9fe99e7ba4e8c3fa264b3aaf0f849ed32d",
                "bank.zip",
            ),
        ),
    ),
    DataSet(
        name="credit-default",
        summary="30,000 card holders",
        credit="UCI Default of Credit Card Clients: Yeh, Lien (2009)",
        read=readers.tables,
        defaults={"target": "default_payment_next_month", "ignore": ("ID",)},
        folder="credit-default",
        files=(File("UCI_Credit_Card.csv"),),
        by_hand=f"Save the workbook in {UCI}/350/default+of+credit+card+clients.zip as "
        "UCI_Credit_Card.csv.",
    ),
    DataSet(
        name="stroke-trial",
        summary="19,435 patients of 466 hospitals in 36 countries",
        credit="International Stroke Trial: Sandercock, Niewada, Członkowska (2011), ODC-By",
        read=readers.tables,
        defaults={"target": "DIED", "features": STROKE_FEATURES, "site_column": "COUNTRY"},
        folder="stroke-trial",
        files=(File("IST.csv"),),
        by_hand="Save the table from https://datashare.ed.ac.uk/handle/10283/124 as IST.csv.",
    ),
    DataSet(
        name="tcga-brca",
        summary="1,088 breast cancer patients of six regions, and their survival",
        credit="The Cancer Genome Atlas, under the GDC's open-access terms, as prepared by FLamby: "
        "Ogier du Terrail et al. (2022)",
        read=readers.tcga_brca,
        defaults={
            "target": "T",
            "event": "E",
            "horizon": 3650,  # ten years, in days
            "site_column": "region",
            "columns": {"age_at_index": {"bounds": (25, 90)}},
        },
        folder="tcga-brca",
        files=(
            File(
                "brca.csv",
                f"{FLAMBY}/brca.csv",
                "sha256:07cb53423f7d579d33cfdbf2cba57b2aee75318b85866c68ce39a75b1f1ba020",
            ),
            File(
                "train_test_split.csv",
                f"{FLAMBY}/dataset_creation_scripts/train_test_split.csv",
                "sha256:1249c6543a4060ff0fdaf8510fc37017755836db6c9fc5e6af96057c36510990",
            ),
        ),
    ),
    DataSet(
        name="fashion-mnist",
        summary="70,000 images of 28 by 28",
        credit="Fashion-MNIST: Xiao, Rasul, Vollgraf, Zalando (2017), MIT",
        read=readers.fashion_mnist,
        defaults={"target": "garment", "classes": readers.GARMENTS},
        folder="fashion-mnist",
        files=tuple(
            File(name, f"{ZALANDO}/{name}", f"md5:{md5}")
            for name, md5 in {
                "train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
                "train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
                "t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
                "t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
            }.items()
        ),
        installed=lambda: Path("/usr/share/datasets/fashion-mnist"),  # Debian's package
    ),
)
DATA_SETS = {each.name: each for each in _SETS}


def data_set(name: str) -> DataSet:
    if name not in DATA_SETS:
        hint = suggest(name, DATA_SETS) or f" There are: {', '.join(DATA_SETS)}."
        raise InputError(f"There is no data set {name!r}.{hint}")
    return DATA_SETS[name]
