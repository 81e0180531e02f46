import subprocess
import sys

import pytest

from emdash_guard.markers.built_in import BUILT_IN, RESERVED, with_built_in
from emdash_guard.markers.language import UNNAMED, is_english, language_of, main_language
from emdash_guard.markers.marker import custom_marker

SENTENCES = [
    ("German", "Gute Idee! Der Zug fährt um acht Uhr ab und kommt gegen Mittag in Köln an."),
    ("German", "Sie können Ihr Passwort jederzeit in den Einstellungen ändern."),
    ("German", "Du kannst den Pull Request mergen, sobald die Unit Tests grün sind."),
    ("German", "Vielen Dank für Ihre Nachricht. Wir melden uns bald."),
    ("German", "BITTE SCHLIESSEN SIE DIE TÜR, WENN SIE DAS HAUS VERLASSEN."),
    ("French", "Bien sûr ! Le train part à huit heures et arrive à Lyon vers midi."),
    ("French", "Vous pouvez modifier votre mot de passe dans les paramètres."),
    ("French", "C'est une excellente question. J'espère que cela vous aide !"),
    ("Spanish", "¡Claro! El tren sale a las ocho y llega a Sevilla al mediodía."),
    ("Spanish", "Puedes cambiar tu contraseña en cualquier momento desde los ajustes."),
    ("Portuguese", "Você pode alterar a sua senha a qualquer momento nas configurações."),
    ("Italian", "Certo! Il treno parte alle otto e arriva a Roma verso mezzogiorno."),
    ("Dutch", "Je kunt je wachtwoord op elk moment wijzigen in de instellingen."),
    ("Swedish", "Du kan när som helst ändra ditt lösenord i inställningarna."),
    ("Danish", "Toget kører klokken otte, og det er meget hurtigere end at køre selv."),
    ("Norwegian", "Toget går klokka åtte, og det er mye raskere enn å kjøre selv."),
    ("Finnish", "Voit vaihtaa salasanasi milloin tahansa. Se on helppoa ja vie vain hetken."),
    ("Polish", "Hasło możesz zmienić w każdej chwili w ustawieniach swojego konta."),
    ("Czech", "Heslo si můžete kdykoli změnit v nastavení svého účtu."),
    (
        "Hungarian",
        "A jelszavát bármikor meg tudja változtatni, és ez csak egy percig tart.",
    ),
    ("Romanian", "Trenul pleacă la ora opt și ajunge în oraș pe la prânz."),
    ("Turkish", "Şifrenizi istediğiniz zaman değiştirebilirsiniz. Bu çok kolay bir işlemdir."),
    ("Indonesian", "Anda bisa mengubah kata sandi kapan saja melalui menu pengaturan."),
    ("Vietnamese", "Bạn có thể đổi mật khẩu bất cứ lúc nào trong phần cài đặt."),
    ("Filipino", "Maaari mong palitan ang iyong password anumang oras sa mga setting."),
    ("Russian", "Вы можете изменить пароль в любое время в настройках."),
    ("Russian", "Запустите Docker Compose и откройте Grafana в браузере."),
    ("Ukrainian", "Ви можете змінити пароль у будь-який час у налаштуваннях."),
    ("Greek", "Μπορείτε να αλλάξετε τον κωδικό σας οποιαδήποτε στιγμή."),
    ("Arabic", "يمكنك تغيير كلمة المرور في أي وقت من الإعدادات."),
    ("Persian", "شما می‌توانید رمز خود را در هر زمان از تنظیمات تغییر دهید."),
    ("Hebrew", "אפשר לשנות את הסיסמה בכל עת דרך ההגדרות."),
    ("Hindi", "आप सेटिंग में जाकर कभी भी अपना पासवर्ड बदल सकते हैं।"),
    ("Bengali", "আপনি যেকোনো সময় আপনার পাসওয়ার্ড পরিবর্তন করতে পারেন।"),
    ("Thai", "คุณสามารถเปลี่ยนรหัสผ่านได้ทุกเมื่อในการตั้งค่า"),
    ("Korean", "설정에서 언제든지 비밀번호를 변경할 수 있습니다."),
    ("Japanese", "パスワードは設定からいつでも変更できます。"),
    ("Japanese", "Pythonのrequestsライブラリを使ってAPIを呼び出します。"),
    ("Chinese", "您可以随时在设置中更改密码。"),
    ("Chinese", "先用 pip install 安装 numpy，然后在脚本里导入它。"),
    (UNNAMED, "Unaweza kubadilisha nenosiri lako wakati wowote kwenye mipangilio ya akaunti yako."),
]
ENGLISH = [
    "You can change your password at any time in the settings.",
    "Great question! Trains leave every hour.",
    'The phrase "je ne sais pas ce que vous voulez dire" means that you did not follow.',
    "In Japanese you would say ありがとうございます, which is the polite form of thanks.",
    "Her motto was *per aspera ad astra*, and she lived by it.",
]
NOT_ANOTHER_LANGUAGE = [
    "Los Angeles, Las Vegas, El Paso, La Jolla, San Luis Obispo, Rio de Janeiro",
    "Leonardo da Vinci\nLudwig van der Waals\nJean de la Fontaine\nOscar de la Renta",
    "- coq au vin\n- pain au chocolat\n- chili con carne\n- dulce de leche\n- pico de gallo",
    "kubectl, nginx, etcd, numpy, scipy, pytest, mypy, ruff, tmux, zsh, fzf, ripgrep, jq",
    "sudo apt install nginx redis tmux zsh fzf ripgrep jq htop ncdu rsync sqlite ffmpeg",
    "Just do it. Think different. Die hard. Carpe diem. Viva la vida.",
    "Let α = 2, β = 3, γ = 5, δ = 7, ε = 11, θ = 13.",
    "Acer rubrum, Quercus alba, Pinus strobus, Betula pendula, Fagus sylvatica, Salix alba",
    'Try "c\'est la vie" or "que sera sera".',
    "Hello: 你好. Thanks: 谢谢. Goodbye: 再见.",
    "Say Здравствуйте to strangers, Привет to friends.",
    "Myocardial ischemia precipitates arrhythmogenic ventricular remodeling, exacerbating "
    "diastolic dysfunction via fibroblast proliferation plus interstitial collagen deposition.",
    "It was a de facto ban, a quid pro quo, a fait accompli.",
    "Menu: spaghetti alla carbonara, risotto ai funghi, pollo alla cacciatora, panna cotta.",
    "Santiago de Cuba, Lima, Quito, Santa Cruz de la Sierra, Cali, Cusco, Mar del Plata, Rosario, "
    "San Juan, La Paz, Sucre, Salta, Tarija, Potosí, Oruro, Arica, Iquique, Talca, Temuco, Osorno.",
    "¯\\_(ツ)_/¯ ಠ_ಠ",
]


@pytest.mark.parametrize(("language", "text"), SENTENCES)
def test_a_sentence_or_two_are_named(language, text):
    assert language_of(text) == language
    assert is_english(text) is False


@pytest.mark.parametrize("text", ENGLISH)
def test_english_is_english_whatever_it_quotes(text):
    assert is_english(text) is True


@pytest.mark.parametrize("text", NOT_ANOTHER_LANGUAGE)
def test_names_terms_and_lists_are_no_other_language(text):
    assert language_of(text) in ("English", None)


@pytest.mark.parametrize("text", ["", " \n", "42", "Ja.", "OK", "positive", "東京", "🚀🚀 1 + 1"])
def test_too_few_words_tell_nothing(text):
    assert language_of(text) is None
    assert is_english(text) is None


def test_a_long_answer_is_in_the_language_of_most_of_it():
    assert language_of("Sure, here is the text. " + f"{SENTENCES[1][1]} " * 80) == "German"
    assert language_of(f"{SENTENCES[1][1]} " + f"{ENGLISH[0]} " * 80) == "English"


@pytest.mark.parametrize(("language", "text"), SENTENCES)
def test_a_long_answer_is_named_as_a_short_one_is(language, text):
    assert language_of(f"{text} " * 40) == language


def test_the_main_language_of_many_answers():
    assert main_language([None, None, "German", "French", "German", "English"]) == "German"
    assert main_language(["English", "German", None]) == main_language([None]) == "English"


def test_plain_english_loads_no_word_list():
    script = (
        "import sys; from emdash_guard.markers.language import is_english;"
        "assert is_english('The kettle boils and then it switches off.');"
        "assert 'wordfreq' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_only_the_librarys_own_wording_markers_are_english_only():
    english_only = {name for name, marker in BUILT_IN.items() if marker.english_only}
    wording = BUILT_IN.keys() - RESERVED - {"emoji", "numbered", "bold_label"}
    assert english_only == wording
    own = {"opener": custom_marker("opener", words=["tolle Frage"], at="opening")}
    assert not with_built_in(own)["opener"].english_only
