// A tap opens a picture at full size, where a phone can scroll and zoom it.

document.addEventListener("DOMContentLoaded", () => {
  for (const picture of document.querySelectorAll("article img")) {
    if (picture.closest("a") || !(picture instanceof HTMLImageElement)) continue;
    const link = document.createElement("a");
    link.href = picture.src;
    link.className = "enlarge";
    picture.replaceWith(link);
    link.append(picture);
  }
});
