"""What the name of a folder, a file or a column says about its contents."""

import re
import unicodedata
from functools import lru_cache
from typing import NamedTuple

from cudacnn.data.samples import TEST, TRAIN, VALIDATION


@lru_cache(maxsize=4096)
def words(name: str) -> tuple[str, ...]:
    """In lower case and without accents: `Validación_trainSet2` has four."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()
    letters = (c for c in unicodedata.normalize("NFKD", spaced) if not unicodedata.combining(c))
    return tuple(re.findall(r"\d+|[^\W\d_]+", "".join(letters)))


def vocabulary(text: str) -> frozenset[str]:
    return frozenset(words(text))


SPLIT_WORDS = {
    TRAIN: vocabulary(
        "train training trainings trainval trn entrainement apprentissage entrenamiento treino "
        "treinamento addestramento allenamento trening treningowy egitim eğitim latih "
        "обучение обучающая 训练 訓練 学習 학습 훈련"
    ),
    VALIDATION: vocabulary(
        "val valid validation validate dev validacion validacao validierung validierungs "
        "validazione validatie validasi walidacja walidacyjny dogrulama "
        "валидация валидационная 验证 驗證 検証 검증"
    ),
    TEST: vocabulary(
        "test testing tst eval evaluation holdout heldout prueba pruebas teste testen essai "
        "testowy uji тест тестовая 测试 測試 テスト 테스트"
    ),
}
# Words that say only that there are images inside.
GENERIC_WORDS = vocabulary(
    "image images img imgs photo photos pictures pics jpeg jpg png jpegimages data dataset "
    "datasets set sets files input archive imagenes imagens bilder daten datos dados donnees "
    "выборка"
)
COMPOUND_ENDING = re.compile(f"({'|'.join(GENERIC_WORDS)}|{'|'.join(words('集 データ 用'))})$")
PART_WORDS = vocabulary("fold part batch chunk shard split subset")
# What the images of one group have in common, the widest first.
GROUP_WORDS = words(
    "patient subject participant person donor individual case lesion study specimen slide "
    "series scan video sequence session"
)
SOURCE_WORDS = vocabulary(
    "day week run take clip vid seq cam camera site plate p s original originals augmented "
    "extra more new old flickr google bing baidu web internet scraped downloaded downloads dcim "
    "jan january feb february mar march apr april may jun june jul july aug august sep sept "
    "september oct october nov november dec december"
)
UNLABELLED_WORDS = vocabulary(
    "unlabeled unlabelled unannotated pred predict prediction predictions inference submission"
)
TO_DO_WORDS = vocabulary("unsorted label labeled labelled sort sorted classify classified annotate")
# They say which test set a folder is, where `tube` or `blood` would name a class.
TEST_SET_WORDS = vocabulary(
    "kaggle competition challenge contest leaderboard official public private final blind hidden "
    "unseen unknown external independent manual custom my our own new old extra more other real "
    "world random sample samples example examples single mixed all for to model demo web internet "
    "stage stg phase round v"
)
COLLECTION_WORDS = vocabulary("all combined merged mixed backup thumbs thumbnails previews")
EXTRA_WORDS = vocabulary(
    "sample samples example examples demo doc docs papers figures plots results output outputs "
    "assets meta"
)


class SplitName(NamedTuple):
    split: int
    rest: tuple[str, ...]  # the words that say more than the split: `seg` in seg_train_images


def split_name(name: str) -> SplitName | None:
    """None unless it has a split's word. Only its neighbours show whether it means that split."""
    splits, rest = set(), []
    for word in words(name):
        stem = COMPOUND_ENDING.sub("", word)
        if named := {split for split, spellings in SPLIT_WORDS.items() if stem in spellings}:
            splits |= named
        elif not (word in GENERIC_WORDS or word.isdecimal()):
            rest.append(word)
    if not splits or {TRAIN, TEST} <= splits:
        return None
    return SplitName(min(splits), tuple(rest))


def plain_split(name: str) -> int | None:
    """The split of a name that says nothing else, such as `Training set`."""
    named = split_name(name)
    return named.split if named and not named.rest else None


def _meaningful(name: str) -> list[str]:
    return [word for word in words(name) if not (word in GENERIC_WORDS or word.isdecimal())]


def is_generic(name: str) -> bool:
    """Such as `images` or `data_2`."""
    return not _meaningful(name) and not GENERIC_WORDS.isdisjoint(words(name))


def is_numbered(name: str) -> bool:
    return any(word.isdecimal() for word in words(name))


def is_part(name: str) -> bool:
    """A numbered piece of a set, such as `fold_1` or `HAM10000_images_part_2`."""
    return is_numbered(name) and (is_generic(name) or not PART_WORDS.isdisjoint(words(name)))


def is_source(name: str) -> bool:
    """Says when or from whom photos were taken, such as `2024-05-01`, `day3` or `patient_7`."""
    if re.match(r"(19|20)\d\d", name) or is_part(name):
        return True
    meaningful = _meaningful(name)
    return bool(meaningful) and all(w in SOURCE_WORDS or w in GROUP_WORDS for w in meaningful)


def is_unlabelled(name: str) -> bool:
    """Such as `seg_pred`, `unsorted` or `to_label`, but not `unsorted_waste`."""
    meaningful = _meaningful(name)
    is_to_do = meaningful[:1] in (["to"], ["unsorted"]) and meaningful[-1] in TO_DO_WORDS
    return is_to_do or not UNLABELLED_WORDS.isdisjoint(meaningful)


def is_test_set(name: str) -> bool:
    """Such as `kaggle_test` or `birds_test_images`, but not `test_tube` or `blood_test`."""
    if not (named := split_name(name)) or named.split != TEST:
        return False
    last = words(name)[-1]
    says_images = plain_split(_meaningful(name)[-1]) and COMPOUND_ENDING.search(last)
    return bool(says_images) or TEST_SET_WORDS.issuperset(named.rest)


def without_split(name: str) -> str:
    """The class in a name that gives a split too: `Type_1` in Type_1_train."""
    parts = re.split(r"[\W_]+|(?<=[a-z])(?=[A-Z])", name)
    return "_".join(p for p in parts if p and plain_split(p) is None and not is_generic(p))


def is_collection(name: str) -> bool:
    """Such as `all_images` or `thumbnails`, which may hold the other folders' photos again."""
    return is_generic(name) or not COLLECTION_WORDS.isdisjoint(words(name))


def is_extra(name: str) -> bool:
    """Something that comes with a set, such as `samples` or `figures`."""
    return not EXTRA_WORDS.isdisjoint(words(name))
