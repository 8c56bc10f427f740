// Keeps a button under the pointer while things come and go above it, so that a click hits what it was aimed at.

/** The button under the pointer, with its distance from the top of the window and of the page. */
let aim = null;

function aimAt(button) {
  const inWindow = button?.getBoundingClientRect().top;
  aim = button ? { button, inWindow, inPage: inWindow + scrollY } : null;
}

function keepAim() {
  if (!aim?.button.isConnected) return;
  const inPage = aim.button.getBoundingClientRect().top + scrollY;
  if (Math.abs(inPage - aim.inPage) < 1) return;
  const wantedScroll = inPage - aim.inWindow;
  document.body.style.minHeight = `${wantedScroll + innerHeight}px`; // A short page could not be scrolled.
  scrollTo(scrollX, wantedScroll);
  aimAt(aim.button);
}

export function steadyThePointer() {
  addEventListener("pointermove", ({ target }) => aimAt(target.closest?.(".notice button")));
  addEventListener("scroll", () => aimAt(aim?.button));
  document.addEventListener("pointerleave", () => aimAt(null));
  new MutationObserver(keepAim).observe(document.body, { subtree: true, childList: true, characterData: true });
}
