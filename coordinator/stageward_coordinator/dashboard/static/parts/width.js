// Lets a picture be drawn at its real size, so that its text does not shrink on a narrow screen.

import { html, useLayoutEffect, useRef, useState } from "../vendor/htm-preact.js";

/** Shows what `draw` makes of the width that there is, in pixels. */
export function AtWidth({ draw }) {
  const holder = useRef();
  const [width, setWidth] = useState(0);
  useLayoutEffect(() => {
    const resizing = new ResizeObserver(([{ contentRect }]) => setWidth(contentRect.width));
    resizing.observe(holder.current);
    return () => resizing.disconnect();
  }, []);
  return html`<div ref=${holder}>${width > 0 && draw(width)}</div>`;
}
