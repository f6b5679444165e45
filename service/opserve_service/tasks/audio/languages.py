"""Languages as callers write them, and as OpenAI's replies name them."""

import re

_TABLE = """
af=afrikaans am=amharic ar=arabic as=assamese az=azerbaijani ba=bashkir be=belarusian bg=bulgarian bn=bengali bo=tibetan
br=breton bs=bosnian ca=catalan cs=czech cy=welsh da=danish de=german el=greek en=english es=spanish et=estonian
eu=basque fa=persian fi=finnish fo=faroese fr=french gl=galician gu=gujarati ha=hausa haw=hawaiian he=hebrew hi=hindi
hr=croatian ht=haitian_creole hu=hungarian hy=armenian id=indonesian is=icelandic it=italian ja=japanese jw=javanese
ka=georgian kk=kazakh km=khmer kn=kannada ko=korean la=latin lb=luxembourgish ln=lingala lo=lao lt=lithuanian lv=latvian
mg=malagasy mi=maori mk=macedonian ml=malayalam mn=mongolian mr=marathi ms=malay mt=maltese my=myanmar ne=nepali
nl=dutch nn=nynorsk no=norwegian oc=occitan pa=punjabi pl=polish ps=pashto pt=portuguese ro=romanian ru=russian
sa=sanskrit sd=sindhi si=sinhala sk=slovak sl=slovenian sn=shona so=somali sq=albanian sr=serbian su=sundanese
sv=swedish sw=swahili ta=tamil te=telugu tg=tajik th=thai tk=turkmen tl=tagalog tr=turkish tt=tatar uk=ukrainian ur=urdu
uz=uzbek vi=vietnamese yi=yiddish yo=yoruba yue=cantonese zh=chinese
"""
LANGUAGE_NAMES = {code: name.replace("_", " ") for code, name in re.findall(r"(\w+)=(\w+)", _TABLE)}
"""By Whisper's code."""

_OTHER_CODES = {"iw": "he", "in": "id", "jv": "jw", "nb": "no", "fil": "tl", "cmn": "zh"}
_OTHER_NAMES = {"mandarin": "zh", "burmese": "my", "farsi": "fa", "filipino": "tl", "flemish": "nl", "haitian": "ht"}
_CODES = {name: code for code, name in LANGUAGE_NAMES.items()} | _OTHER_CODES | _OTHER_NAMES


def language_code(given: str) -> str:
    """For a code, a name, a tag such as "en-US" or a token such as "<|en|>". What is none of them comes back."""
    language = re.split("[-_]", given.strip("<|> ").lower())[0]
    return language if language in LANGUAGE_NAMES else _CODES.get(language, given)
